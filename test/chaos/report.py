"""The outcome of a run, as Markdown tables by kind of fault and by stream."""

from bisect import bisect
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from chaos.checker import HARMLESS, Defect, Finding, Gap
from chaos.faults import Strike
from chaos.schedule import CDC, KAFKA, STREAMS, Fault, Kind

EXAMPLES = 10

_SERVER_WIDE = (
    Kind.KILL_RELAY,
    Kind.CRASH_SERVER,
    Kind.RESTART_FAST,
    Kind.RESTART_IMMEDIATE,
    Kind.PROMOTE,
    Kind.CHANGE_EVENT_TYPES,
)


@dataclass
class Report:
    strikes: list[Strike] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # whatever else went wrong
    remarks: list[str] = field(default_factory=list)  # what this machine could not do
    load: Counter[str] = field(default_factory=Counter)
    committed: Counter[str] = field(default_factory=Counter)  # by stream

    @property
    def violations(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.defect not in HARMLESS]

    @property
    def passed(self) -> bool:
        return not self.violations and not self.errors

    def __str__(self) -> str:
        lines = [*self._by_fault(), "", *self._by_stream(), ""]
        lines.append("Load: " + ", ".join(f"{name} {count:,}" for name, count in sorted(self.load.items())))
        lines += self.remarks
        for defect in Defect:
            found = [finding for finding in self.violations if finding.defect == defect]
            lines += [
                f"{defect.value}: {each.stream or 'server'}: {each.detail}" for each in found[:EXAMPLES]
            ]
        lines += [f"error: {error}" for error in self.errors[:EXAMPLES]]
        return "\n".join([*lines, "PASSED" if self.passed else "FAILED"])

    def _by_fault(self) -> list[str]:
        rows: dict[str, Counter[str]] = {kind.value: Counter() for kind in Kind}
        for strike in self.strikes:
            counts = {
                "in flight": strike.in_flight,
                "in a catch-up": strike.catching_up,
                "refused": strike.refused,
            }
            rows[strike.fault.kind.value].update(
                ["count", *(name for name, holds in counts.items() if holds)]
            )
        for stream in (*STREAMS, None):
            suspects = [strike for strike in self.strikes if stream is None or _reaches(strike.fault, stream)]
            starts, ends = [strike.time for strike in suspects], [strike.ended for strike in suspects]
            for finding in (finding for finding in self.findings if finding.stream == stream):
                # An event is lost by a fault that ends after it was written. All else shows after its cause.
                if finding.defect in (Defect.LOST, Defect.WRONG_ROW, Defect.ANNOUNCED):
                    index = min(bisect(ends, finding.time), len(ends) - 1)
                else:
                    index = bisect(starts, finding.time) - 1
                cause = suspects[index].fault.kind.value if index >= 0 else "before any"
                rows.setdefault(cause, Counter())[finding.defect.value] += 1
        defects = [defect.value for defect in Defect if defect not in (Defect.ANNOUNCED, Defect.MOVED)]
        return _table("fault", ["count", "in flight", "in a catch-up", "refused", *defects], rows)

    def _by_stream(self) -> list[str]:
        rows = {stream: Counter(events=self.committed[stream]) for stream in STREAMS}
        for gap in self.gaps:
            rows[gap.stream]["stops"] += 1
        for finding in self.findings:
            if finding.stream:
                rows[finding.stream][finding.defect.value] += 1
        defects = [defect.value for defect in Defect if defect != Defect.RESTART]
        return _table("stream", ["events", "stops", *defects], rows)


def _reaches(fault: Fault, stream: str) -> bool:
    if fault.kind in (Kind.KILL_BROKER, Kind.FREEZE_BROKER):
        return stream in (KAFKA, CDC)
    return stream == fault.stream or fault.kind in _SERVER_WIDE


def _table(title: str, columns: list[str], rows: Mapping[str, Counter[str]]) -> list[str]:
    """Padded, so that it reads in a terminal too."""
    filled = {name: row for name, row in rows.items() if row} | {"total": sum(rows.values(), Counter())}
    cells = [[_capital(text) for text in (title, *columns)]]
    cells += [[_capital(name), *(f"{row[column]:,}" for column in columns)] for name, row in filled.items()]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    return [
        "| " + " | ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]) + " |"
        for name, *figures in cells
    ]


def _capital(text: str) -> str:
    return text if text.startswith("pg_") or text in STREAMS else text[0].upper() + text[1:]
