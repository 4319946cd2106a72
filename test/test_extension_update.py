"""ALTER EXTENSION ... UPDATE from each released version gives what CREATE EXTENSION gives.

A release adds its install script to test/released/. The comparison is proved on a made-up earlier version.
"""

from pathlib import Path

import pytest

from harness import machine

CATALOG = (Path(__file__).parent / "harness" / "catalog.sql").read_text()
RELEASED = sorted((Path(__file__).parent / "released").glob("pg_outbox--*.sql"))

# What the made-up version does differently, and the update that mends it.
CHANGES = {
    "column": (
        "ALTER TABLE outbox._captures ADD obsolete int",
        "ALTER TABLE outbox._captures DROP obsolete",
    ),
    "privilege": (
        "REVOKE SELECT ON outbox.event_types FROM PUBLIC",
        "GRANT SELECT ON outbox.event_types TO PUBLIC",
    ),
    "function": (
        "ALTER FUNCTION outbox._trigger_prefix STABLE",
        "ALTER FUNCTION outbox._trigger_prefix IMMUTABLE",
    ),
    "trigger": (
        "ALTER TABLE outbox._outboxes ENABLE TRIGGER invalidate_caches",
        "ALTER TABLE outbox._outboxes ENABLE ALWAYS TRIGGER invalidate_caches",
    ),
}


@pytest.fixture
def scripts(db):
    """The server's folder of extension scripts. What a test adds is removed again."""
    folder = Path(machine.run(machine.program("pg_config"), "--sharedir").strip()) / "extension"
    before = set(folder.iterdir())
    yield folder
    for path in set(folder.glob("pg_outbox--*")) - before:
        path.unlink()


def install(folder, name, script):
    (folder / name).write_text(script)
    (folder / name).chmod(0o644)


def differences_after_update(db, version):
    fresh = set(db.rows(CATALOG))
    db.execute(f"DROP EXTENSION pg_outbox; CREATE EXTENSION pg_outbox VERSION '{version}'")
    db.execute("ALTER EXTENSION pg_outbox UPDATE")
    return {name for name, _ in fresh ^ set(db.rows(CATALOG))}


@pytest.mark.parametrize("script", RELEASED, ids=lambda path: path.stem)
def test_a_released_version_updates_to_a_fresh_one(db, scripts, script):
    if not (scripts / script.name).exists():
        install(scripts, script.name, script.read_text())
    assert differences_after_update(db, script.stem.removeprefix("pg_outbox--")) == set()


@pytest.mark.parametrize(
    ("mended", "differing"),
    [
        (list(CHANGES), set()),
        (["column", "function"], {"view outbox.event_types", "table outbox._outboxes"}),
        (["privilege", "trigger"], {"table outbox._captures", "function outbox._trigger_prefix()"}),
    ],
)
def test_the_comparison_finds_what_an_update_forgets(db, scripts, mended, differing):
    current = db.value("SELECT extversion FROM pg_extension WHERE extname = 'pg_outbox'")
    script = (scripts / f"pg_outbox--{current}.sql").read_text()
    install(scripts, "pg_outbox--0.0.0.sql", script + ";".join(change for change, _ in CHANGES.values()))
    install(scripts, f"pg_outbox--0.0.0--{current}.sql", ";".join(CHANGES[name][1] for name in mended))
    assert differences_after_update(db, "0.0.0") == differing
