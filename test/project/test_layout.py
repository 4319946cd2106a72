"""The source folders keep to the table in docs/internals/architecture.md."""

import re
from collections import Counter

from harness.machine import ROOT

MOST_FILES = 27
TABLE_ROW = re.compile(r"^\| `(\w+)/` \|.*\|(.*)\|$", re.MULTILINE)
MAY_INCLUDE = {
    folder: set(re.findall(r"`(\w+)`", allowed))
    for folder, allowed in TABLE_ROW.findall((ROOT / "docs/internals/architecture.md").read_text())
}
PARTS = dict(re.findall(r"^(\w+): (.*)", (ROOT / "scripts/source_folders.txt").read_text(), re.MULTILINE))
CXX_FOLDERS = " ".join(PARTS.values()).split()


def files(folders, pattern):
    return [
        path.relative_to(ROOT)
        for folder in folders
        for path in (ROOT / folder).rglob(pattern)
        if path.is_file()
    ]


def test_the_table_has_every_source_folder():
    assert set(MAY_INCLUDE) == {*CXX_FOLDERS, "control"}


def test_each_folder_includes_only_what_the_table_allows():
    violations = []
    for path in files(CXX_FOLDERS, "*.[ch]pp"):
        own = path.parts[0]
        for header in re.findall(r'^\s*#\s*include "(.*)"', (ROOT / path).read_text(), re.MULTILINE):
            if header.endswith(".hpp"):
                is_allowed = header.split("/")[0] in {own, *MAY_INCLUDE[own]} and ".." not in header
            else:  # the server's, which has a folder common/ too
                is_allowed = own in PARTS["server"].split()
            if not is_allowed:
                violations.append(f"{path} includes {header}")
    assert violations == []


def test_no_source_folder_is_crowded():
    sizes = Counter(str(path.parent) for path in files(MAY_INCLUDE, "*"))
    assert {folder: size for folder, size in sizes.items() if size > MOST_FILES} == {}


def test_nothing_compares_the_name_of_a_sink():
    kinds = re.findall(r"^ +SINK\((\w+)", (ROOT / "common/sink_traits.hpp").read_text(), re.MULTILINE)
    assert "kafka" in kinds
    compared = r"(kind_?|(sink|destination)_?\.name) *(==|!=|=|<>|IN \() *"
    comparison = re.compile(rf"""{compared}["']({"|".join(kinds)})["']""")
    sources = files(CXX_FOLDERS, "*.[ch]pp") + files(["control"], "*.sql")
    assert [str(path) for path in sources if comparison.search((ROOT / path).read_text())] == []
