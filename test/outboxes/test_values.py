"""The direct JSON writer against the server's own jsonb and to_jsonb, digit for digit."""

import json
import re
from decimal import Decimal

import psycopg
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from harness import machine

EXAMPLES = settings(max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck))

NEUTRAL = "SET TimeZone = 'UTC'; SET DateStyle = 'ISO, MDY'; SET lc_monetary = 'C'; SET search_path = ''"
HOSTILE = """
    SET TimeZone = 'Asia/Kathmandu'; SET DateStyle = 'German, DMY'; SET IntervalStyle = iso_8601;
    SET extra_float_digits = -10; SET bytea_output = escape; SET quote_all_identifiers = on;
    SET search_path = public; SET standard_conforming_strings = off
"""

TYPES = """
    CREATE TYPE public.mood AS ENUM ('calm', 'a "b"');
    CREATE DOMAIN public.moment AS timestamptz;
    CREATE DOMAIN public.moments AS public.moment[];
    CREATE TYPE public.floatrange AS RANGE (subtype = float8);
    CREATE TYPE public.moneyrange AS RANGE (subtype = money);
    CREATE TYPE public.classrange AS RANGE (subtype = regclass);
    CREATE TYPE public.pair AS ("a ""b"" c" interval, gone int, at public.moments, data bytea, doc jsonb);
    ALTER TYPE public.pair DROP ATTRIBUTE gone;
"""


def quoted(text):
    """As an element of an array or composite literal."""
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def arrays(elements):
    element = st.just("NULL") | elements.map(quoted)

    def of(items, length):
        return st.lists(items, min_size=length, max_size=length).map(
            lambda parts: "{" + ",".join(parts) + "}"
        )

    square = of(of(element, 2), 3)
    return st.integers(0, 3).flatmap(lambda n: of(element, n)) | square | square.map("[0:2][5:6]={}".format)


def documents(texts):
    scalars = st.sampled_from(["null", "true", "false"]) | NUMBERS | texts.map(json.dumps)

    def containers(values):
        members = st.tuples(texts.map(json.dumps), values).map(":".join)
        return st.lists(values, max_size=40).map(lambda parts: "[" + ",".join(parts) + "]") | st.lists(
            members, max_size=40
        ).map(lambda parts: "{" + ",".join(parts) + "}")

    return st.recursive(scalars, containers, max_leaves=60)


def ranges(bounds):
    return st.lists(bounds, min_size=2, max_size=2).map(lambda pair: "[{},{}]".format(*sorted(pair)))


def integers(bits):
    return st.integers(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1).map(str)


NUMBERS = st.builds(
    "{}e{}".format, st.integers(-(10**40), 10**40), st.integers(-8, 8) | st.integers(-300, 300)
)
INFINITE = st.sampled_from(["infinity", "-infinity"])
FAR_AWAY = st.sampled_from(["0044-03-15 12:00:00.5 BC", "10000-01-01", "294276-12-30 23:59:59.999999"])
TIMESTAMPS = st.datetimes().map(str) | st.dates().map(str) | INFINITE | FAR_AWAY
INTERVALS = st.builds("{} months {} days {} microseconds".format, *[st.integers(-(10**8), 10**8)] * 3)
BYTES = st.binary().map(lambda data: "\\x" + data.hex())
FINITE = st.floats(allow_nan=False, allow_infinity=False)


def literals(characters):
    texts = st.text(characters, max_size=40) | st.text('ab"\\\n\x01', max_size=40)
    pairs = st.tuples(INTERVALS, arrays(TIMESTAMPS), BYTES, documents(texts)).map(
        lambda fields: "(" + ",".join(map(quoted, fields)) + ")"
    )
    return {
        "boolean": st.sampled_from("tf"),
        "smallint": integers(16),
        "integer": integers(32),
        "bigint": integers(64),
        "real": st.floats(width=32).map(repr),
        "float8": st.floats().map(repr),
        "numeric": NUMBERS | INFINITE | st.just("NaN"),
        "money": st.integers(-(2**63), 2**63 - 1).map(lambda cents: str(Decimal(cents).scaleb(-2))),
        "text": texts | texts.map(lambda text: text * 500),
        "char(40)": texts,
        "name": texts,
        "uuid": st.uuids().map(str),
        "bytea": BYTES,
        "date": st.dates().map(str) | INFINITE | FAR_AWAY,
        "timetz": st.times().map("{}+05:45".format),
        "timestamp": TIMESTAMPS,
        "timestamptz": TIMESTAMPS,
        "interval": INTERVALS,
        "jsonb": documents(texts),
        "point": st.builds("({},{})".format, FINITE, FINITE),
        "oid": st.integers(0, 2**32 - 1).map(str),
        "int2vector": st.sampled_from(["", "1 2"]),
        "regtype": st.sampled_from(["public.mood", "integer"]),
        "tstzrange": ranges(st.datetimes()),
        "datemultirange": ranges(st.dates()).map("{{{}}}".format),
        "public.floatrange": ranges(FINITE),
        "public.moneyrange": ranges(st.integers(-9999, 9999)),
        "public.classrange": st.just("[public.pair,)"),
        "public.mood": st.sampled_from(["calm", 'a "b"']),
        "public.moments": arrays(TIMESTAMPS),
        "public.pair": pairs | st.just("(,,,)"),
        "public.pair[]": st.lists(pairs.map(quoted), max_size=2).map(
            lambda parts: "{" + ",".join(parts) + "}"
        ),
        "text[]": arrays(texts),
        "float8[]": arrays(st.floats().map(repr)),
    }


def exact(text):
    """Parsed, with numbers as they are written."""
    return json.loads(text, parse_int=lambda n: ("number", n), parse_float=lambda n: ("number", n))


def hostile_session(db):
    session = db.connect()
    session.execute(HOSTILE)
    for locale in machine.run("locale", "-a").split():
        if re.match("de_DE|en_GB|en_US|ja_JP", locale):
            session.execute("SELECT set_config('lc_monetary', %s, false)", [locale])
    return session


@pytest.fixture
def make_database(cluster):
    made = []
    yield lambda encoding: made.append(cluster.create_database(encoding=encoding)) or made[-1]
    for database in made:
        database.drop()


@pytest.mark.parametrize(
    ("encoding", "codec"), [pytest.param("UTF8", "utf-8", marks=pytest.mark.smoke), ("LATIN1", "latin-1")]
)
def test_captured_rows_equal_to_jsonb(make_database, encoding, codec):
    db = make_database(encoding)
    columns = literals(st.characters(codec=codec, exclude_characters="\0"))
    definitions = ", ".join(f'"{name}" {name}' for name in columns)
    db.execute(NEUTRAL)
    db.execute(
        f"{TYPES}; CREATE TABLE public.given ({definitions}); CREATE TABLE public.t (LIKE public.given)"
    )
    db.execute("SELECT outbox.capture('public.t', 'row', '{insert}', key_columns => '{public.pair,money}')")
    writer = hostile_session(db)
    places = ", ".join(["%s"] * len(columns))
    insert = f"INSERT INTO public.given VALUES ({places}) RETURNING to_jsonb(given)::text"

    @EXAMPLES
    @given(st.tuples(*columns.values()))
    def check(row):
        expected = exact(db.value(insert, row))
        writer.execute("WITH moved AS (DELETE FROM given RETURNING *) INSERT INTO t TABLE moved")
        [(key, payload)] = db.rows("DELETE FROM public.t_row_outbox RETURNING key, payload::text")
        assert exact(payload) == expected
        assert exact(key) == [expected["public.pair"], expected["money"]]

    check()
    assert writer.value("SELECT '2024-02-29 12:00Z'::timestamptz::text") == "29.02.2024 17:45:00 +0545"


def test_jsonb_is_the_servers_text_without_spaces(db):
    db.execute("SELECT outbox.create_event_type('doc')")

    @EXAMPLES
    @given(st.lists(documents(st.text(st.characters(codec="utf-8", exclude_characters="\0"))), max_size=5))
    def check(batch):
        query = "SELECT d::text, outbox.emit('doc', d) FROM unnest(%s::text[]::jsonb[]) d"
        for text, event in db.rows(query, [batch]):
            compact = re.sub(r'("(?:[^"\\]|\\.)*")| ', lambda found: found[1] or "", text)
            assert (
                db.value("DELETE FROM doc_outbox WHERE id = %s RETURNING payload::text", [event]) == compact
            )

    check()


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("real", "SELECT (random() - 0.5) * 10 ^ (n % 70 - 35) FROM generate_series(1, 5000) n"),
        ("float8", "SELECT (random() - 0.5) * 10 ^ (n % 600 - 300) FROM generate_series(1, 5000) n"),
        ("numeric", "SELECT round(n * 10.0 ^ (n % 21 - 12), n % 70) FROM generate_series(0, 2500) n"),
        ("numeric", "VALUES (1e131071), (-1e-16383), (0.000), (-10000.0001)"),
        ("jsonb", "SELECT jsonb_object_agg(n, n * 1.5) OVER (ORDER BY n) FROM generate_series(1, 100) n"),
        ("json", """VALUES (' {"a":\n[1.50, "\\u00e9"]} '::json), ('null'), (NULL)"""),
        ("money", "SELECT (n * 7)::numeric / 100 FROM generate_series(-200, 200) n"),
    ],
)
def test_sweeps(db, kind, values):
    db.execute(f"{NEUTRAL}; CREATE TABLE public.t (value {kind}, id serial PRIMARY KEY)")
    db.execute(f"SELECT outbox.capture('public.t', 'row'); INSERT INTO public.t (value) {values}")
    written = db.column("SELECT payload::text FROM public.t_row_outbox ORDER BY seq")
    expected = db.column("SELECT to_jsonb(t)::text FROM public.t ORDER BY id")
    assert written and list(map(exact, written)) == list(map(exact, expected))


def test_keys_are_in_the_databases_encoding(make_database):
    db = make_database("LATIN1")
    db.execute("SELECT outbox.create_event_type('e')")
    db.execute(r"""SELECT outbox.emit('e', '1', '"é\u00e8\n"'::json), outbox.emit('e', '1', 'é"'::name)""")
    assert db.column("SELECT key FROM e_outbox ORDER BY seq") == ["éè\n", 'é"']
    with pytest.raises(psycopg.errors.UntranslatableCharacter, match="no equivalent in LATIN1"):
        db.execute(r"""SELECT outbox.emit('e', '1', '"\u20ac"'::json)""")
