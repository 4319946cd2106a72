"""usage: skipped_tests.py REPORT...

Prints the ids of the tests that some of these pytest runs skipped and none of them ran, as pytest takes them
on its command line. Each report comes from --junitxml.
"""

import sys
from collections.abc import Iterable
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]


def node_id(case: ElementTree.Element) -> str:
    """A report writes test/test_a.py::Class::test_b as the class test.test_a.Class and the name test_b."""
    owner, name = case.get("classname", ""), case.get("name", "")
    # A module that was skipped as a whole is a name without a class.
    parts = [*owner.split("."), name] if owner else name.split(".")
    end = next(n for n in range(len(parts), 0, -1) if is_module(parts[:n]))
    return "::".join(["/".join(parts[:end]) + ".py", *parts[end:]])


def is_module(parts: list[str]) -> bool:
    return parts[-1].isidentifier() and (ROOT / ("/".join(parts) + ".py")).is_file()


def never_run(reports: Iterable[str]) -> list[str]:
    skipped, ran = set(), set()
    for report in reports:
        for case in ElementTree.parse(report).iter("testcase"):
            test, skip = node_id(case), case.find("skipped")
            if skip is not None and skip.get("type") != "pytest.xfail":
                skipped.add(test)
            else:
                ran |= {test, test.partition("::")[0]}
    return sorted(skipped - ran)


if __name__ == "__main__":
    for test in never_run(sys.argv[1:]):
        print(test)
