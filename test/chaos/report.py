"""The outcome of a run, as a table by kind of fault."""

from bisect import bisect
from collections import Counter
from dataclasses import dataclass, field

from chaos.checker import Defect, Finding
from chaos.faults import Strike
from chaos.schedule import Kind

EXAMPLES = 10


@dataclass
class Report:
    strikes: list[Strike] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # whatever else went wrong
    load: Counter[str] = field(default_factory=Counter)
    committed: int = 0
    purged: int = 0

    @property
    def violations(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.defect != Defect.DUPLICATE]

    @property
    def passed(self) -> bool:
        return not self.violations and not self.errors

    def __str__(self) -> str:
        lines = [*self._table(), ""]
        lines.append(f"{self.committed:,} events committed, of which retention has purged {self.purged:,}")
        lines.append("Load: " + ", ".join(f"{name} {count:,}" for name, count in sorted(self.load.items())))
        for defect in Defect:
            details = [finding.detail for finding in self.violations if finding.defect == defect]
            lines += [f"{defect.value}: {detail}" for detail in details[:EXAMPLES]]
        lines += [f"error: {error}" for error in self.errors[:EXAMPLES]]
        return "\n".join([*lines, "PASSED" if self.passed else "FAILED"])

    def _table(self) -> list[str]:
        columns = ["faults", "in flight", "in catch-up", *(defect.value for defect in Defect)]
        rows: dict[str, Counter[str]] = {kind.value: Counter() for kind in Kind}
        for strike in self.strikes:
            rows[strike.kind.value].update(
                {"faults": 1, "in flight": int(strike.in_flight), "in catch-up": int(strike.catching_up)}
            )
        times = [strike.time for strike in self.strikes]
        for finding in self.findings:
            # An event is lost by a fault after it was written. All else shows after its cause.
            index = min(bisect(times, finding.time) - (finding.defect != Defect.LOST), len(times) - 1)
            cause = self.strikes[index].kind.value if index >= 0 else "before any"
            rows.setdefault(cause, Counter())[finding.defect.value] += 1
        rows["total"] = sum(rows.values(), Counter())
        return [" " * 18 + "".join(f"  {column}" for column in columns)] + [
            f"{name:<18}" + "".join(f"{row[column]:>{len(column) + 2},}" for column in columns)
            for name, row in rows.items()
        ]
