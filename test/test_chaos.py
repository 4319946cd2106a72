"""A short `make chaos`, and proof that its checker can fail."""

import os
import signal
from collections import Counter
from dataclasses import replace

import pytest

from chaos.checker import Defect, Event, Finding, check_events, unprovoked_restarts
from chaos.faults import Strike
from chaos.report import Report
from chaos.run import run
from chaos.schedule import Kind, schedule

A1 = Event("a1", "a", 1, "id-a1", 1)
A2 = Event("a2", "a", 2, "id-a2", 2)
A3 = Event("a3", "a", 3, "id-a3", 3)
B1 = Event("b1", "b", 1, "id-b1", 4)
LEDGER = [A1, A2, A3, replace(B1, id=None)]


def defects(ledger, arrivals):
    return Counter(finding.defect.value for finding in check_events(ledger, arrivals))


@pytest.mark.parametrize(
    ("arrivals", "expected"),
    [
        ([A1, A2, A3, B1], {}),
        ([B1, A1, A2, A3], {}),
        ([A1, A2, A3, A2, A3, B1], {"duplicate": 2}),
        ([A1, A3, B1], {"lost": 1}),
        ([A1, A2, B1], {"lost": 1}),
        ([], {"lost": 4}),
        ([A1, replace(A2, token="rolled back"), A2, A3, B1], {"phantom": 1}),
        ([A1, replace(A2, token="rolled back"), A3, B1], {"phantom": 1, "lost": 1}),
        ([A1, A2, replace(A3, key="b"), B1], {"phantom": 1, "lost": 1}),
        ([A3, A1, A2, B1], {"reordered": 2}),
        ([A1, A3, A2, A3, B1], {"reordered": 1, "duplicate": 1}),
        ([replace(A1, id="other"), A2, A3, B1], {"changed id": 1}),
        ([A1, A2, A3, B1, replace(B1, id="other")], {"changed id": 1, "duplicate": 1}),
        ([A1, A2, A3, replace(B1, id=None)], {"changed id": 1}),
    ],
)
def test_the_checker_finds_what_was_doctored(arrivals, expected):
    assert defects(LEDGER, arrivals) == expected


@pytest.mark.parametrize("defect", Defect)
def test_anything_but_a_duplicate_fails_the_run(defect):
    report = Report(findings=[Finding(defect, 0, "doctored")])
    assert report.passed == (defect == Defect.DUPLICATE)
    assert str(report).endswith("PASSED" if report.passed else "FAILED")


def test_a_loss_counts_for_the_next_fault_and_a_duplicate_for_the_last():
    strikes = [Strike(Kind.DROP_SLOT, 10, True, False), Strike(Kind.PROMOTE, 20, True, True)]
    report = Report(strikes, [Finding(Defect.LOST, 15, ""), Finding(Defect.DUPLICATE, 15, "")])
    lines = [" ".join(line.split()) for line in str(report).splitlines()]
    assert "slot drop 1 1 0 0 0 0 0 0 1" in lines
    assert "promotion 1 1 1 1 0 0 0 0 0" in lines


def test_a_crash_is_unprovoked_unless_it_is_the_sigkill_of_a_victim(make_cluster):
    cluster = make_cluster()
    pids = []
    for number in (signal.SIGKILL, signal.SIGKILL, signal.SIGQUIT):
        with cluster.database() as session:
            start = len(cluster.log())
            pids.append(session.value("SELECT pg_backend_pid()"))
            os.kill(pids[-1], number)
            cluster.wait_for_log("ready to accept connections", start)
    cluster.restart("immediate")

    killed, quit = unprovoked_restarts(cluster.log(), {pids[0], pids[2]})
    assert f"(PID {pids[1]}) was terminated by signal 9" in killed
    assert f"(PID {pids[2]}) exited with exit code 2" in quit


def test_a_seed_fixes_the_schedule():
    faults = schedule(7, 1000)
    assert faults[:50] == schedule(7, 50) != schedule(8, 50)
    counts = Counter(fault.kind for fault in faults)
    assert min(counts[kind] for kind in Kind) >= 10


@pytest.mark.timeout(400)
def test_every_kind_of_fault_does_no_worse_than_duplicate(kafka_available):
    outcome = run(seed=1, faults=len(Kind) + 5)
    print(*(log[-10000:] for log in outcome.logs))
    assert outcome.report.passed, str(outcome.report)
    assert {strike.kind for strike in outcome.report.strikes} == set(Kind)

    first, *rest = outcome.arrivals
    without_first = [event for event in rest if event.token != first.token]
    assert defects(outcome.ledger, without_first)["lost"] == 1
    assert defects(outcome.ledger, [*without_first, first])["reordered"] == 1
