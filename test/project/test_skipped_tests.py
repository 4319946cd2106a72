"""CI's check that no test is skipped on every server version."""

import os
import shutil
import sys

from harness import machine

TESTS = """
import os, pytest
def test_everywhere(): pass
@pytest.mark.xfail
def test_expected_to_fail(): assert False
@pytest.mark.parametrize("text", ["a.b::c", "é /"])
def test_on_18(text):
    if os.environ["MAJOR"] != "18": pytest.skip()
class TestGroup:
    @pytest.mark.skip
    def test_nowhere(self): pass
"""
MODULE = """
import os, pytest
if os.environ["MAJOR"] != "18": pytest.skip(allow_module_level=True)
def test_it(): pass
"""


def test_what_one_run_skips_is_given_to_the_next(tmp_path):
    for name in ("scripts", "test"):
        (tmp_path / name).mkdir()
    script = shutil.copy(machine.ROOT / "scripts/skipped_tests.py", tmp_path / "scripts")
    (tmp_path / "pytest.ini").touch()
    (tmp_path / "test/test_some.py").write_text(TESTS)
    (tmp_path / "test/test_module.py").write_text(MODULE)

    def left_after(major, *arguments):
        env = os.environ | {"MAJOR": major, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        machine.run(
            sys.executable, "-m", "pytest", f"--junitxml={major}.xml", *arguments, cwd=tmp_path, env=env
        )
        return machine.run(sys.executable, script, *tmp_path.glob("*.xml"))

    left = left_after("15")
    assert len(left.splitlines()) == 4
    (tmp_path / "left").write_text(left)
    assert left_after("18", "@left") == "test/test_some.py::TestGroup::test_nowhere\n"
