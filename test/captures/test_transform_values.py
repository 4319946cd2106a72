"""A transform takes jsonb, which holds less than a column of type json does."""

import pytest

SHOP = """
    CREATE TABLE notes (n int PRIMARY KEY, body json);
    CREATE FUNCTION message(change jsonb) RETURNS outbox.message
    RETURN (SELECT (NULL, body ->> 'a', body, NULL)::outbox.message
            FROM coalesce(change #> '{after,body}', change #> '{before,body}') body);
    SELECT outbox.capture('notes', 'note', transform => 'message')"""


@pytest.mark.parametrize(
    ("encoding", "seen"),
    [
        (
            "UTF8",
            {
                r'"x\u0000y"': "x<U+0000>y",
                r'"\ud800"': "<U+d800>",
                "1e999999": "<number 1e999999>",
                '"<U+0041>"': "<U+0041>",
            },
        ),
        ("LATIN1", {r'"\u20ac"': "<U+20ac>"}),
        ("SQL_ASCII", {r'"\u00e9"': "<U+00e9>"}),
    ],
)
def test_any_json_can_be_written_and_reaches_the_payload(admin, encoding, seen):
    with admin.cluster.create_database(encoding=encoding) as db:
        db.execute(SHOP)
        for value, key in seen.items():
            body = f'{{"a":{value}}}'
            db.execute("INSERT INTO notes VALUES (1, %s)", [body])
            db.execute("UPDATE notes SET n = n; DELETE FROM notes")
            assert db.rows("DELETE FROM notes_note_outbox RETURNING key, payload::text") == [(key, body)] * 3
