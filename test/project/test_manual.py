"""The example that opens a page of the manual gives the result that the page shows."""

import re

import pytest

from harness import machine
from harness.waiting import wait_until

# The examples of the other pages need a broker or a shell.
PAGES = [
    "aggregates",
    "backfill",
    "captures",
    "cdc",
    "formats",
    "monitoring",
    "outboxes",
    "plugin",
    "privileges",
    "publishers",
    "schema-changes",
    "streams",
]


def without_layout(text):
    return re.sub(r"\s|--+", "", text)


@pytest.mark.parametrize("page", PAGES)
def test_the_opening_example(db, folder, page):
    opening = (machine.ROOT / "docs" / f"{page}.md").read_text().split("\n## ")[0]
    script, shown = re.search(r"```sql\n(.*?)\n```\n\n```\n(.*?)```", opening, re.DOTALL).groups()
    setup, query = script.replace("/tmp/", f"{folder}/").rsplit("\n", 1)
    expected = ".*".join(re.escape(part) for part in without_layout(shown).split("..."))
    results = []

    def psql(statements):
        options = ["--no-psqlrc", "--quiet", "--set=ON_ERROR_STOP=1", "--pset=footer=off"]
        return machine.run(machine.program("psql"), *options, db.dsn, input=statements)

    def is_as_shown():
        results.append(psql(query))
        return re.fullmatch(expected, without_layout(results[-1]))

    psql(setup)
    wait_until(is_as_shown, explain=lambda: results[0] + results[-1])
