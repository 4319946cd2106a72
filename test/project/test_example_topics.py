"""The examples that people copy keep an entity's events in one topic, and so in order."""

import re

from harness.machine import ROOT

PAGES = ["README.md", "docs/*.md", "examples/**/*.md", "examples/**/*.sql", "scripts/demo.py"]
CALL = re.compile(
    r"outbox\.create_stream\('[^']*', '[^']*', '\{(?P<patterns>[^']*)\}'(?P<rest>.*?)\)[;\"]", re.DOTALL
)


def may_split(call):
    if topic := re.search(r"\btopic\s*=> '([^']*)'", call["rest"]):
        return "{event_type}" in topic[1] or "{op}" in topic[1]
    # These options choose the topic by the table or by a column.
    return re.search("[*?,]", call["patterns"]) and not re.search("topic_prefix|route_column", call["rest"])


def test_no_example_gives_several_event_types_a_topic_each():
    calls = [
        (page, call) for glob in PAGES for page in ROOT.glob(glob) for call in CALL.finditer(page.read_text())
    ]
    assert len(calls) > 10
    assert [(page.name, call[0]) for page, call in calls if may_split(call)] == []
