"""Two types of one name in one library share their inline functions, and the linker picks one silently."""

import re
from collections import defaultdict

from harness.machine import ROOT

LIBRARY = ["common", "engine", "pg", "extension", "decoder", "bgworker", "library"]
LINE = re.compile(
    r"^(?:namespace ?(?P<opens>[\w:]*) \{|(?P<closes>\} // namespace)"
    r"|(?:struct|class) (?P<type>\w+) [^;]*?\{)",
    re.MULTILINE,
)


def types_with_linkage(source):
    namespaces = []
    for line in LINE.finditer(source):
        if line["opens"] is not None:
            namespaces.append(line["opens"])
        elif line["closes"]:
            namespaces.pop()
        elif all(namespaces):
            yield "::".join([*namespaces, line["type"]])


def test_no_two_types_of_the_library_have_one_name():
    files = defaultdict(list)
    for folder in LIBRARY:
        for path in (ROOT / folder).rglob("*.[ch]pp"):
            for name in types_with_linkage(path.read_text()):
                files[name].append(path.name)
    assert "outbox::Buffer" in files
    assert {name: where for name, where in files.items() if len(where) > 1} == {}
