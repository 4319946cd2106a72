"""What the README, the reference and the package metadata say is true."""

import json
import re

from harness import machine
from harness.machine import ROOT
from scripts import sql_reference


def sql_blocks():
    return re.findall(r"^```sql\n(.*?)^```", (ROOT / "README.md").read_text(), re.MULTILINE | re.DOTALL)


def run_blocks(db, kafka, blocks):
    for block in blocks:
        script = block.replace("localhost:9092", kafka.bootstrap)
        machine.run(machine.program("psql"), "--no-psqlrc", "--set=ON_ERROR_STOP=1", db.dsn, input=script)


def test_quick_start_and_every_later_statement(db, make_kafka):
    kafka = make_kafka()
    db.execute("DROP EXTENSION pg_outbox")
    kafka.create_topics(["orders"])
    quick_start, *later = sql_blocks()

    run_blocks(db, kafka, [quick_start])
    db.wait_for_delivery("orders")
    [event] = kafka.read_all("orders")
    assert (event.key, event.json()) == (b"1", {"id": 1, "status": "new"})
    assert "orders" in machine.run(machine.program("pg_outbox"), "status", "--dbname", db.dsn)

    run_blocks(db, kafka, later)
    db.wait_for_delivery("orders")
    bodies = [event.json() for event in kafka.read_all("orders")]
    assert {"id": 1, "total": 42} in bodies
    assert bodies[-1]["order_lines"] == [{"order_id": 1, "sku": "tea"}]


def test_every_place_names_one_version(db):
    version = db.value("SELECT extversion FROM pg_extension WHERE extname = 'pg_outbox'")
    meta = json.loads((ROOT / "META.json").read_text())
    assert (meta["version"], meta["provides"]["pg_outbox"]["version"]) == (version, version)
    assert version in machine.run(machine.program("pg_outbox"), "--version")


def test_the_sql_reference_is_current(db):
    assert sql_reference.PAGE.read_text() == sql_reference.render(db), "run make reference"


def test_links_between_pages_lead_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")]
    links = [
        (page, *link)
        for page in pages
        for link in re.findall(r"\]\((?!\w+://)([^)#\s]*)#?([^)\s]*)\)", page.read_text())
    ]
    assert links
    assert [link for link in links if not leads_somewhere(*link)] == []


def leads_somewhere(page, path, anchor):
    target = page.parent / path if path else page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
