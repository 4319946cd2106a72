"""A short `make chaos`, and proof that its checker can fail."""

import http.client
import os
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import groupby

import pytest

from chaos.checker import (
    Arrival,
    Defect,
    Entry,
    Finding,
    Gap,
    check_events,
    check_mirror,
    unprovoked_restarts,
)
from chaos.faults import Strike
from chaos.load import carries
from chaos.report import Report
from chaos.run import run
from chaos.schedule import CDC, KAFKA, STREAMS, WEBHOOK, Kind, kinds_named, opening, schedule
from harness.proxies import http_proxy
from harness.tools import repack
from harness.waiting import wait_until

LEDGER = [
    Entry("a1", "a", 1, "id-a1", 1, xid=101),
    Entry("a2", "a", 2, "id-a2", 2, xid=102),
    Entry("a3", "a", 3, "id-a3", 3, xid=103),
    Entry("b1", "b", 1, None, 4, xid=104),
]
A1, A2, A3, B1 = (
    Arrival(entry.token, entry.key, entry.number, f"id-{entry.token}", 10, row={"n": entry.number})
    for entry in LEDGER
)


def defects(findings):
    return Counter(finding.defect.value for finding in findings)


def snapshot_of(event):
    return replace(event, op="snapshot", id="of a snapshot")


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
        ([snapshot_of(A3), A1, A2, A3, B1], {}),
        ([A1, A2, snapshot_of(A3), B1], {"lost": 1}),
        ([A1, A2, A3, B1, snapshot_of(replace(A3, token="rolled back"))], {"phantom": 1}),
    ],
)
def test_the_checker_finds_what_was_doctored(arrivals, expected):
    assert defects(check_events(LEDGER, arrivals)) == expected


def stored(event, partition, time):
    return replace(event, partition=partition, time=time)


@pytest.mark.parametrize(
    ("arrivals", "expected"),
    [
        ([stored(A1, 0, 1.5), stored(A2, 0, 4), stored(A3, 1, 5)], {}),
        # A repeat in the new partition, of what the old one had in time.
        ([stored(A1, 0, 1.5), stored(A2, 0, 4), stored(A3, 1, 5), stored(A2, 1, 6)], {"duplicate": 1}),
        ([stored(A1, 0, 1.5), stored(A3, 1, 4), stored(A2, 0, 5)], {"passed in a move": 1}),
        # It was on its way to the old partition when its sender died.
        ([stored(A1, 0, 1.5), stored(A3, 1, 4), stored(A2, 1, 5)], {"passed in a move": 1}),
        ([stored(A1, 0, 1.5), stored(A3, 0, 4), stored(A2, 0, 5)], {"reordered": 1}),
        ([stored(A1, 1, 1.5), stored(A3, 1, 4), stored(A2, 1, 5)], {"reordered": 1}),
        ([stored(A1, 0, 1.5), stored(A2, 2, 4), stored(A3, 1, 5)], {"reordered": 1}),
    ],
)
def test_new_partitions_excuse_only_what_was_under_way_when_its_key_moved(arrivals, expected):
    assert defects(check_events(LEDGER[:3], arrivals, homes=lambda _: {0, 1})) == expected


GAP = Gap(CDC, "events may be missing in public.products", since="102:102:", until="104:104:")


@pytest.mark.parametrize(
    ("gap", "table", "lost"),
    [
        (GAP, "products", {"a1", "b1"}),
        (GAP, "journal", {"a1", "a2", "a3", "b1"}),
        (GAP, None, {"a1", "a2", "a3", "b1"}),
        (replace(GAP, until=None), "products", {"a1", "a2", "a3", "b1"}),
        (replace(GAP, since="101:103:101", until="103:105:103"), "products", {"a2", "a3"}),
    ],
)
def test_a_gap_excuses_only_its_own_stretch_of_the_tables_that_it_names(gap, table, lost):
    ledger = [replace(entry, only_in_wal=table) for entry in LEDGER]
    found = {
        entry.token: finding.defect
        for entry, finding in zip(ledger, check_events(ledger, [], [gap]), strict=True)
    }
    assert {token for token, defect in found.items() if defect == Defect.LOST} == lost


DELETE = replace(A3, op="delete")


@pytest.mark.parametrize(
    ("table", "arrivals", "wrong"),
    [
        ({"a": {"n": 3}}, [A1, A2, A3, A2], 0),
        ({"a": {"n": 3}}, [snapshot_of(A3), A2, snapshot_of(A3)], 0),
        ({"a": {"n": 3}}, [stored(A3, 1, 4), stored(A2, 0, 5)], 0),
        ({}, [A1, A2, DELETE, A2], 0),
        ({"a": {"n": 3}}, [A1, A2], 1),
        ({"a": {"n": 3}}, [A1, A3, A2], 1),
        ({"a": {"n": 3}}, [A1, A2, replace(A3, row={"n": 3, "stray": 1})], 1),
        ({"a": {"n": 3}}, [A1, A2, DELETE], 1),
        ({"a": {"n": 3}, "b": {"n": 1}}, [], 2),
        ({}, [A1, A2], 1),
    ],
)
def test_a_mirror_must_end_with_its_table(table, arrivals, wrong):
    assert defects(check_mirror(table, LEDGER, arrivals))["wrong row"] == wrong


@pytest.mark.parametrize(("is_delete", "xid", "wrong"), [(True, 103, 0), (True, 104, 1), (False, 103, 1)])
def test_a_gap_leaves_only_its_deletes_out_of_a_mirror(is_delete, xid, wrong):
    ledger = [*LEDGER[:2], replace(LEDGER[2], only_in_wal="products", is_delete=is_delete, xid=xid)]
    table = {} if is_delete else {"a": {"n": 3}}
    assert defects(check_mirror(table, ledger, [A1, A2], [GAP]))["wrong row"] == wrong


@pytest.mark.parametrize("defect", Defect)
def test_every_violation_fails_the_run(defect):
    report = Report(findings=[Finding(defect, 0, "doctored")])
    assert report.passed == (defect.value in ("duplicate", "in a named gap", "passed in a move"))
    assert str(report).endswith("PASSED" if report.passed else "FAILED")


def test_a_loss_counts_for_its_streams_next_fault_and_a_duplicate_for_the_last():
    (fault,) = schedule(1, 1)
    strikes = [
        Strike(replace(fault, kind=Kind.DROP_SLOT, stream=KAFKA), 10, 11, True, False),
        Strike(replace(fault, kind=Kind.TRUNCATE, stream=WEBHOOK), 16, 17, True, False, refused=True),
        Strike(replace(fault, kind=Kind.PROMOTE, stream=CDC), 20, 21, True, True),
    ]
    findings = [Finding(Defect.LOST, 15, "", KAFKA), Finding(Defect.DUPLICATE, 17, "", KAFKA)]
    lines = [" ".join(line.replace("|", "").split()) for line in str(Report(strikes, findings)).splitlines()]
    assert lines[2:6] == [
        "Slot drop 1 1 0 0 0 0 0 0 0 0 1",
        "Promotion 1 1 1 0 1 0 0 0 0 0 0",
        "TRUNCATE 1 1 0 1 0 0 0 0 0 0 0",
        "Total 3 3 1 1 1 0 0 0 0 0 1",
    ]
    assert "kafka 0 0 1 0 0 0 0 0 0 1" in lines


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
    assert min(counts[kind] for kind in Kind) >= 5


def test_half_of_a_run_is_long_stretches_in_which_no_slot_is_lost():
    runs = [
        (loses, len(list(run))) for loses, run in groupby(fault.loses_slot for fault in schedule(7, 1000))
    ]
    assert sum(length for loses, length in runs if not loses and length >= 100) >= 500
    assert sum(length for loses, length in runs if loses) >= 100


def test_faults_can_be_chosen_by_group_and_kind():
    kinds = kinds_named(["administrator", "black_hole"])
    faults = schedule(1, 200, kinds)
    assert {fault.kind for fault in faults} == kinds
    assert not any(fault.loses_slot for fault in faults)
    assert len(schedule(1, 5, kinds_named(["promote"]))) == 5
    with pytest.raises(ValueError, match="'wires' is none of process, slot"):
        kinds_named(["wires"])


def post(proxy, timeout=30):
    with closing(http.client.HTTPConnection(*proxy.server_address, timeout=timeout)) as client:
        client.request("POST", "/", b"event")
        try:
            return client.getresponse().status
        except OSError as error:
            return type(error)


@pytest.mark.parametrize(
    ("fault", "result", "copies"),
    [
        (http_proxy.Refuse(503), 503, 0),
        (http_proxy.FailAfterStoring(502), 502, 1),
        (http_proxy.DropReply(), http.client.RemoteDisconnected, 1),
        (http_proxy.HalfClose(), http.client.RemoteDisconnected, 1),
        (http_proxy.BlackHole(), TimeoutError, 0),
    ],
)
def test_the_http_proxy_spoils_one_exchange(receiver, fault, result, copies):
    with http_proxy.HttpProxy(receiver.port) as proxy:
        proxy.inject(fault)
        assert post(proxy, timeout=0.2 if result is TimeoutError else 30) == result
        wait_until(lambda: not proxy.pending)
        assert post(proxy) == 204
        wait_until(lambda: len(receiver.accepted) == copies + 1)


def test_the_http_proxy_holds_a_reply_until_another_has_passed(receiver):
    with http_proxy.HttpProxy(receiver.port) as proxy, ThreadPoolExecutor() as pool:
        proxy.inject(http_proxy.DelayReply(60))
        first = pool.submit(post, proxy)
        wait_until(lambda: receiver.accepted)
        assert not first.done()
        wait_until(lambda: post(proxy) == 204 and first.done())
        assert first.result() == 204


@pytest.mark.timeout(600)
def test_every_kind_of_fault_does_no_worse_than_duplicate(kafka_available):
    kinds = set(Kind) - ({Kind.REPACK} if repack.why_unavailable() else set())
    outcome = run(seed=1, faults=len(opening(kinds)), kinds=kinds)
    print(*(log[-10000:] for log in outcome.logs))
    assert outcome.report.passed, str(outcome.report)
    assert {strike.fault.kind for strike in outcome.report.strikes} == kinds
    assert CDC in {gap.stream for gap in outcome.report.gaps}

    for stream in STREAMS:
        ledger = [entry for entry in outcome.ledger if carries(stream, entry.key)]
        gaps = [gap for gap in outcome.report.gaps if gap.stream == stream]
        # Its key has later events, and it is older than any gap.
        first = next(event for event in outcome.arrivals[stream] if event.key[0] in "gu")
        rest = [
            replace(event, partition=0) for event in outcome.arrivals[stream] if event.token != first.token
        ]
        assert defects(check_events(ledger, rest, gaps))["lost"] == 1
        late = check_events(ledger, [*rest, replace(first, partition=0)], gaps)
        assert any(finding.defect == Defect.REORDERED and first.token in finding.detail for finding in late)

        table = {key: row for key, row in outcome.mirrored.items() if carries(stream, key)}
        without_one = [event for event in outcome.arrivals[stream] if event.key != min(table)]
        assert defects(check_mirror(table, ledger, without_one, gaps)) == {"wrong row": 1}
