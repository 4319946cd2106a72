"""pg_outbox apply with the streams of a postgres-operator manifest."""

import json
import os
import subprocess
import textwrap

import pytest

from harness import machine
from harness.manifests import EXAMPLES, ManifestFile, configuration, example, line_of, run_client
from harness.nakadi import Nakadi
from harness.streams import call

SHIPPED = "shop-api.order-shipped"
PALLETS = f"""\
        sales.pallets_outbox:
          eventType: {SHIPPED}
          recoveryEventType: shop-api.shipping-failures
"""


@pytest.fixture
def file(db, folder):
    db.execute((EXAMPLES / "tables.sql").read_text())
    call(db, "create_sink", "bus", "file", {"path": str(folder / "events")})
    return ManifestFile(db, folder / "streams.yaml", "--sink", "bus")


@pytest.fixture
def sample(db):
    return example("operator-manifest.yaml", db)


def entry(db, tables, application="app", **settings):
    """JSON is YAML too."""
    tables = {name: {"eventType": t} if isinstance(t, str) else t for name, t in tables.items()}
    return json.dumps({"applicationId": application, "database": db.name, "tables": tables} | settings) + "\n"


def delivered(file, *streams):
    for stream in streams:
        file.db.wait_for_delivery(stream)
    return [(e["type"], e["data"]) for e in machine.json_lines(file.path.parent / "events")]


def overrides(db):
    return db.value("SELECT options -> 'tables' FROM outbox.streams")


@pytest.mark.smoke
def test_the_sample_delivers_to_nakadi_with_its_recovery(db, file, sample):
    with Nakadi() as nakadi:
        for name in ["shop-api.payment-due", SHIPPED]:
            nakadi.create_event_type(name, "undefined", schema={"required": ["n"]})
        for name in ["shop-api.shipping-failures", f"{SHIPPED}-dead-letter-queue"]:
            nakadi.create_event_type(name, "undefined", schema={})
        call(db, "create_sink", "nakadi", "nakadi", {"url": nakadi.url})
        file.arguments = ("--sink", "nakadi")

        before = configuration(db)
        preview = file.apply(sample, "--dry-run")
        assert configuration(db) == before
        assert "  + table sales.parcels_outbox\n" in preview and "      batch_size: 100\n" in preview
        assert file.apply(sample).splitlines() == [*preview.splitlines()[:-1], "4 changes applied."]
        before = configuration(db)
        assert file.apply(sample, "--prune") == "No changes.\n"
        assert configuration(db) == before and file.warnings == ""

        db.wait_for_delivery("shop-api")
        db.execute("""
            INSERT INTO sales.payment_due_outbox (payload) VALUES ('{"bad": 1}'), ('{"n": 1}');
            INSERT INTO sales.parcels_outbox (p_body) VALUES ('{"bad": 2}'), ('{"n": 2}');
            INSERT INTO sales.pallets_outbox (payload) VALUES ('{"bad": 3}'), ('{"n": 3}');
            UPDATE sales.payment_due_outbox SET payload = '{"n": 4}' WHERE id = 2;
            DELETE FROM sales.parcels_outbox""")
        db.wait_for_delivery("shop-api")
        assert nakadi.events("shop-api.payment-due") == [{"n": 1}, {"n": 4}]
        assert sorted(nakadi.events(SHIPPED), key=str) == [{"n": 2}, {"n": 3}]
        assert nakadi.events(f"{SHIPPED}-dead-letter-queue") == [{"bad": 2}]
        assert nakadi.events("shop-api.shipping-failures") == [{"bad": 3}]
        assert db.status("shop-api")["skipped"] == 1
    assert sorted(db.column("SELECT key_column FROM outbox._outboxes")) == ["id", "id", "p_id"]


def test_files_as_people_save_them_mean_the_same(db, file, sample):
    file.apply(sample)
    fragment = textwrap.dedent(sample[sample.index("  streams:") :])
    anchored = sample.replace("spec:", f"x-shipped: &shipped {{eventType: {SHIPPED}, idColumn: id}}\nspec:")
    for variant in [
        sample.replace("\n", "\r\n").encode("utf-8-sig"),
        sample.replace("\n", "\r"),
        sample.encode("utf-16"),
        ("\ufeff" + sample.replace("\n", "\r\n")).encode("utf-16-be"),
        sample.rstrip().replace("true", "yes").replace("100", '"100"'),
        anchored.replace(f"  eventType: {SHIPPED}", "  <<: *shipped"),
        f"---\nkind: Service\nspec: {{}}\n---\n{sample}---\n# nothing\n",
        f"kind: List\nitems:\n-\n{textwrap.indent(sample, '  ')}",
        fragment,
        fragment.removeprefix("streams:\n"),
    ]:
        assert file.apply(variant, "--prune") == "No changes.\n", variant


def test_a_mistake_has_its_line_and_changes_nothing(db, file, sample):
    for old, new, message in [
        ("batchSize", "batchsize", 'Did you mean "batchSize"?'),
        ("batchSize: 100", "batchSize: 1e3", "must be a whole number"),
        ("batchSize: 100", "batchSize:\xa0100", "no-break space"),
        ("      batchSize", "\tbatchSize", "indented with a tab"),
        ("kind: postgresql", "kind: postgres", 'Did you mean "postgresql"?'),
        ("  streams:", "  stream:", 'Did you mean "streams"?'),
        ("ignoreRecovery: true", "ignoreRecovery: maybe", "must be true or false"),
        ("idColumn: p_id", "eventType: again", "already given on line 19"),
        ("idColumn: p_id", "idColumn: pid", 'column "pid" of table sales.parcels_outbox does not exist'),
        ("idColumn: p_id", "idColumn: [p_id]", "must be text"),
        ("idColumn: p_id", "idColumn: &a [*a]", "contains it"),
        ("idColumn: p_id", "idColumn: 'p_id", "a quote is never closed"),
        ("idColumn: p_id", "idColumn: *none", "invalid YAML"),
        ("payloadColumn: p_body", "payloadColumn: body", "is not an outbox"),
        ("eventType: shop-api.payment-due", "eventType: shop-*", "invalid event type"),
        ("sales.pallets_outbox", "sales.palets_outbox", 'Did you mean "sales.pallets_outbox"?'),
        ('sales.parcels_outbox: "', 'parcels_outbox: "', 'is not in "tables"'),
        ("@.source.lsn", "@.source.ts_ms", "cannot read @.source.ts_ms"),
        ("> 2000", "> '2000'", "is compared with a number"),
        ("> 2000)]", "> 2000]", 'expected ")"'),
        ("applicationId: shop-api", "applicationId: shop api", "invalid stream name"),
    ]:
        error = file.mistake(sample.replace(old, new))
        assert error.startswith(f"{line_of(sample, old)}: ") and message in error, new
    for saved, line, message in [
        (sample.replace("shop-db", "sh\xf6p").encode("latin-1"), 5, "Save the file as UTF-8"),
        (sample.encode("utf-32"), 1, "Save the file as UTF-8"),
        (sample.replace("shop-db", "shop\x1b"), 5, "control characters"),
        (f"kind: Service\n---\n\ufeff{sample}", 3, "byte-order mark"),
        (f"{sample}x-note: 'open\n".encode("utf-16"), sample.count("\n") + 1, "a quote is never closed"),
        ("[" * 2000, 1, "nested more than"),
    ]:
        error = file.mistake(saved)
        assert error.startswith(f"{line}: ") and message in error, error
    for nothing in ["", "# streams:\n", "kind: Service\n"]:
        assert "holds no manifest" in file.mistake(nothing, "--prune")
    assert "invalid YAML" in file.mistake(",")


def test_recovery_follows_the_operators_rules(db, file):
    target, ignore = {"recoveryEventType": "r"}, {"ignoreRecovery": True}
    for enabled, settings, expected, is_reported in [
        (None, {}, ["retry"], False),
        (None, ignore, ["retry"], True),
        (False, target, ["retry"], True),
        (None, target, ["dead_letter", "r"], False),
        (None, target | ignore, ["skip"], True),
        (True, {}, ["dead_letter", "e-dead-letter-queue"], False),
    ]:
        file.apply(entry(db, {"sales.pallets_outbox": {"eventType": "e"} | settings}, enableRecovery=enabled))
        assert list(overrides(db)["sales.pallets_outbox"].values()) == expected
        assert bool(file.warnings) == is_reported
    file.apply(entry(db, {"sales.pallets_outbox": "e"}, cpu="250m", memory="1Gi"))
    assert '"cpu" has no meaning' in file.warnings and '"memory" has no meaning' in file.warnings


def test_filters_keep_what_the_operators_would(db, file):
    kept = {
        "[?(@.source.txId > 1 && @.source.lsn < 5)]": [],
        "$[?(@['source']['table'] == 't1' && @.op in ['c', 'u'])]": [1, 2, 3],
        "[?(@.after.payload.s != 'it\\'s')]": [2, 3],
        "[?(@.after.payload.s =~ /A.c/i || !@.after.payload.s)]": [2, 3],
        "[?(@.after.payload.s =~ /b/ || (@.after.id nin ['2', \"3\"]))]": [1],
    }
    for i in range(len(kept)):
        db.execute(f"""
            CREATE TABLE t{i} (id int, payload jsonb);
            INSERT INTO t{i} VALUES (1, '{{"n": 1, "s": "it''s"}}'), (2, '{{"n": 2, "s": "abc"}}'),
                                    (3, '{{"n": 3}}')""")
    filters = {f"t{i}": text for i, text in enumerate(kept)}
    file.apply(entry(db, {name: name for name in filters}, filter=filters))
    events = delivered(file, "app")
    assert {text: [data["n"] for type_, data in events if type_ == t] for t, text in filters.items()} == kept


def test_a_business_table_means_the_outbox_beside_it(db, file):
    db.execute("""
        CREATE TABLE orders (id int PRIMARY KEY, payload text);
        SELECT outbox.capture('orders', 'order.changed');
        CREATE TABLE sales.items (id int);
        CREATE TABLE sales.items_item_sold_outbox (id int, payload json);
        CREATE TABLE "a'b""; --" ("i'd" int, "$1 \\" json)""")
    odd = {"eventType": "odd", "idColumn": "i'd", "payloadColumn": "$1 \\"}
    text = entry(db, {"orders": "order.changed", "Sales.Items": "item-sold", "a'b\"; --": odd})
    file.apply(text)
    assert file.apply(text) == "No changes.\n"
    db.wait_for_delivery("app")
    db.execute("""
        INSERT INTO orders VALUES (1, 'x');
        INSERT INTO sales.items_item_sold_outbox VALUES (1, '2');
        INSERT INTO "a'b""; --" VALUES (1, '3')""")
    expected = [("order.changed", {"id": 1, "payload": "x"}), ("item-sold", 2), ("odd", 3)]
    assert sorted(delivered(file, "app"), key=str) == sorted(expected, key=str)
    assert "was made in SQL" in file.mistake(entry(db, {"orders_order_changed_outbox": "other"}, "b"))


def test_applications_that_share_an_event_type_send_only_their_tables(db, file):
    file.apply(
        entry(db, {"sales.pallets_outbox": "e"}, "a")
        + "---\n"
        + entry(db, {"sales.payment_due_outbox": "e"}, "b")
    )
    db.execute("INSERT INTO sales.pallets_outbox VALUES (1, '1')")
    db.execute("INSERT INTO sales.payment_due_outbox VALUES (1, '2')")
    assert sorted(delivered(file, "a", "b")) == [("e", 1), ("e", 2)]


def test_an_outbox_of_the_same_type_that_appears_later_is_not_sent(db, file):
    text = entry(db, {"sales.pallets_outbox": "e"})
    file.apply(text)
    db.execute("""
        CREATE TABLE theirs (id int, payload json); INSERT INTO theirs VALUES (1, '"old"');
        SELECT outbox.register_table('theirs', 'e');
        ALTER TABLE sales.pallets_outbox RENAME TO crates_outbox""")
    db.wait_for_delivery("app")
    db.execute("""INSERT INTO theirs VALUES (2, '"new"'); INSERT INTO sales.crates_outbox VALUES (1, '1')""")
    assert delivered(file, "app") == [("e", 1)]
    assert file.apply(text.replace("pallets", "crates")) == "No changes.\n"


def test_an_update_that_leaves_a_large_payload_as_it_is_is_sent(db, file):
    db.execute("""
        CREATE TABLE jobs (id int, state text, payload json) PARTITION BY LIST (id);
        ALTER TABLE jobs ALTER payload SET STORAGE EXTERNAL;
        CREATE TABLE jobs1 PARTITION OF jobs FOR VALUES IN (1)""")
    text = entry(db, {"jobs": "e"})
    file.apply(text)
    db.wait_for_delivery("app")
    db.execute("""
        CREATE TABLE jobs2 PARTITION OF jobs FOR VALUES IN (2);
        INSERT INTO jobs SELECT generate_series(1, 2), 'new', to_json(repeat('x', 5000));
        UPDATE jobs SET state = 'done'""")
    assert delivered(file, "app") == [("e", "x" * 5000)] * 4
    assert file.apply(text) == "No changes.\n"
    db.execute("ALTER TABLE jobs1 REPLICA IDENTITY DEFAULT")
    assert "  ~ table public.jobs\n      replica identity: full\n" in file.apply(text)


def test_a_table_with_a_column_list_in_a_publication_can_still_be_updated(db, file):
    db.execute("""
        CREATE TABLE jobs (id int PRIMARY KEY, payload json);
        CREATE PUBLICATION ids FOR TABLE jobs (id)""")
    file.apply(entry(db, {"jobs": "e"}))
    db.wait_for_delivery("app")
    db.execute("INSERT INTO jobs VALUES (1, '1'); UPDATE jobs SET payload = '2'")
    assert delivered(file, "app") == [("e", 1), ("e", 2)]


def test_prune_removes_only_what_this_source_made(db, file, sample, folder):
    db.execute("CREATE TABLE mine (id int, payload json); CREATE TABLE theirs (LIKE mine)")
    call(db, "register_table", "mine", "mine", key_column="id")
    call(db, "create_stream", "by-hand", "bus", ["mine"])
    other = ManifestFile(db, folder / "other.yaml", "--sink", "bus")
    other.apply(entry(db, {"theirs": "theirs"}, "other"))
    file.apply(f"{sample}---\n{entry(db, {'mine': 'mine', 'theirs': 'theirs'})}")
    assert "was made in SQL" in file.mistake(entry(db, {"mine": "mine"}, "by-hand"))
    for stream in ["shop-api", "app", "other"]:
        db.wait_for_delivery(stream)
    assert "cannot change its event type" in other.mistake(entry(db, {"theirs": "renamed"}, "other"))

    smaller = sample.replace(PALLETS, "")
    call(db, "pause_stream", "shop-api")
    db.execute("INSERT INTO sales.pallets_outbox VALUES (1, '1')")
    assert "may not have delivered" in file.mistake(smaller)
    call(db, "resume_stream", "shop-api")
    db.wait_for_delivery("shop-api")
    file.apply(smaller)
    assert "stream app is no longer declared; --prune removes it" in file.warnings
    db.execute("INSERT INTO sales.pallets_outbox VALUES (2, '2')")
    assert delivered(file, "shop-api", "app") == [(SHIPPED, 1)]

    # What was made again in SQL is no longer the manifest's.
    call(db, "unregister", "sales.payment_due_outbox")
    call(db, "register_table", "sales.payment_due_outbox", "by-hand")
    call(db, "alter_table", "sales.parcels_outbox", key_column="p_id")
    db.wait_for_delivery("shop-api")
    assert file.apply("streams: []", "--prune").splitlines()[1:-1] == [
        "  - table sales.pallets_outbox",
        "  - table sales.parcels_outbox",
        "  - stream app",
        "  - stream shop-api",
    ]
    assert sorted(db.column("SELECT name FROM outbox.streams")) == ["by-hand", "other"]
    assert sorted(db.column("SELECT event_type FROM outbox.event_types")) == ["by-hand", "mine", "theirs"]


def test_a_moved_file_takes_its_objects_along(db, file, sample, folder):
    file.apply(sample)
    call(db, "alter_stream", "shop-api", topic="by-hand")
    moved = ManifestFile(db, folder / "moved.yaml", "--sink", "bus")
    assert "      batch_size: 100 -> 7\n" in moved.apply(sample.replace("100", "7"))
    assert file.apply("streams: []", "--prune") == "No changes.\n"
    assert db.value("SELECT topic FROM outbox.streams") == "by-hand"


def test_a_listed_table_that_the_streams_owner_cannot_read_is_a_mistake(db, file):
    db.execute("""
        CREATE ROLE team;
        CREATE TABLE own (id int, payload json);
        ALTER TABLE own OWNER TO team;
        SELECT outbox.grant_admin('team'), outbox.grant_sink('bus', 'team')""")
    file.apply(entry(db, {"own": "e"}))
    call(db, "alter_stream", "app", owner="team")
    both = entry(db, {"own": "e", "sales.pallets_outbox": "e"})
    assert "would not send sales.pallets_outbox" in file.mistake(both)
    db.execute("GRANT USAGE ON SCHEMA sales TO team; GRANT SELECT ON sales.pallets_outbox TO team")
    file.apply(both)
    db.wait_for_delivery("app")
    db.execute("INSERT INTO sales.pallets_outbox VALUES (1, '1')")
    assert delivered(file, "app") == [("e", 1)]


def test_several_databases(db, file, cluster):
    second = cluster.create_database("host=x 'y'")
    try:
        second.execute("CREATE TABLE there (id int, payload json)")
        error = file.mistake(entry(db, {"there": "e"}))
        assert f'does not exist in database "{db.name}"' in error
        assert f'exists in database "{second.name}"' in error

        first = entry(db, {"sales.pallets_outbox": "e"})
        both = f"{first}---\n{entry(second, {'there': 'e'})}"
        assert file.mistake(both).startswith('3: sink "bus" does not exist')
        call(second, "create_sink", "bus", "file", {"path": str(file.path.parent / "second")})
        assert file.apply(both).endswith("4 changes applied.\n")
        second.wait_for_delivery("app")
        assert file.apply(first, "--prune").splitlines()[:-1] == [
            f"database {second.name}",
            "  - table public.there",
            "  - stream app",
        ]
    finally:
        second.drop()


def test_an_application_that_the_operator_streams_needs_a_start(db, file, sample):
    db.execute("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [f"fes_{db.name}_shop_api"])
    db.execute("INSERT INTO sales.pallets_outbox VALUES (1, '1')")
    assert "--start latest" in file.mistake(sample)
    file.apply(sample, "--start", "latest")
    db.execute("INSERT INTO sales.pallets_outbox VALUES (2, '2')")
    assert delivered(file, "shop-api") == [(SHIPPED, 2)]
    assert file.apply(sample) == "No changes.\n"


def test_a_role_connects_by_libpqs_conventions_and_needs_its_grants(db, file, cluster):
    db.execute("""
        CREATE ROLE deploy LOGIN PASSWORD 'secret';
        CREATE TABLE own (id int, payload json);
        ALTER TABLE own OWNER TO deploy""")
    text = entry(db, {"own": "e"})
    tcp = ["-h", "127.0.0.1", "-p", cluster.port, "-U", "deploy"]

    def apply(*arguments, **env):
        return run_client("apply", "-f", "-", "--sink", "bus", *arguments, input=text, env=env)

    refused = apply(*tcp)
    assert refused.returncode == 2 and "no password supplied" in refused.stderr
    assert "grant_admin" in apply(*tcp, PGPASSWORD="secret").stderr
    db.execute("SELECT outbox.grant_admin('deploy'), outbox.grant_sink('bus', 'deploy')")
    assert "2 changes" in apply("-d", f"postgresql://deploy:secret@127.0.0.1:{cluster.port}/postgres").stdout
    socket = {"PGHOST": str(cluster.folder), "PGPORT": str(cluster.port), "PGUSER": "deploy"}
    assert apply(**socket).stdout == "No changes.\n"
    assert "--source" in apply("--prune", **socket).stderr
    assert apply("--no-such-option").returncode == 64


def test_the_password_is_asked_for_on_the_terminal(db, file, cluster, sample):
    db.execute("CREATE ROLE typist LOGIN SUPERUSER PASSWORD 'secret'")
    file.path.write_text(sample)
    command = [machine.program("pg_outbox"), "apply", "-f", file.path, "--sink", "bus", "--prune"]
    command += ["-h", "127.0.0.1", "-p", str(cluster.port), "-U", "typist"]
    keyboard, terminal = os.openpty()
    with subprocess.Popen(
        ["setsid", "--ctty", "--wait", *command], stdin=terminal, stdout=subprocess.PIPE
    ) as client:
        os.close(terminal)
        assert os.read(keyboard, 100) == b"Password: "
        os.write(keyboard, b"secret\n")
        assert client.communicate(timeout=30)[0].endswith(b"4 changes applied.\n")
    os.close(keyboard)
