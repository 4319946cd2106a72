"""The files of control/ are layers: each names only what itself or an earlier one defines."""

import re
from itertools import groupby

from harness.machine import ROOT

CONTROL = ROOT / "control"
ORDER = (CONTROL / "order.txt").read_text().split()
DEFINITION = re.compile(r"^CREATE (FUNCTION|VIEW|TABLE|TYPE|SEQUENCE) outbox\.(\w+)", re.MULTILINE)


def definitions(file):
    return DEFINITION.findall((CONTROL / file).read_text())


def names_used(file):
    """A hint may name any public function, so only internal names count inside a string."""

    def internal_names(text):
        return "" if text[0].startswith("--") else " ".join(re.findall(r"outbox\._\w+", text[0]))

    code = re.sub(r"'[^']*'|--.*", internal_names, (CONTROL / file).read_text())
    return set(re.findall(r"\boutbox\.(\w+)", code))


def test_the_order_has_every_file_once_and_keeps_each_folder_together():
    files = {str(path.relative_to(CONTROL)) for path in CONTROL.rglob("*.sql")}
    assert sorted(ORDER) == sorted(file for file in files if not file.startswith("updates/"))
    folders = [folder for folder, _ in groupby(file.split("/")[0] for file in ORDER)]
    assert len(folders) == len(set(folders))


def test_no_file_uses_a_later_one():
    later, uses = {}, []
    for file in reversed(ORDER):
        for _, name in definitions(file):
            later.pop(name, None)
        uses += [f"{file} uses {name} of {later[name]}" for name in names_used(file) if name in later]
        later |= {name: file for _, name in definitions(file)}
    assert uses == []


def test_stored_tables_are_together():
    with_tables = {file for file in ORDER for kind, _ in definitions(file) if kind == "TABLE"}
    assert {file.split("/")[0] for file in with_tables} == {"tables"}


def test_messages_go_through_the_functions_that_hide_internal_context():
    raising = re.compile(r"^\s*RAISE\s+(NOTICE|WARNING|INFO|EXCEPTION|')", re.MULTILINE)
    assert [file for file in ORDER if raising.search((CONTROL / file).read_text())] == []
