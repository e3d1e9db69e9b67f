"""Holds a recording against the reference, and says whether it passes and why."""

from dataclasses import dataclass

from glmpatch.errors import printable
from glmpatch.evaluation.gate.measures import PREFILL, Distance, distances_by_group, summarise
from glmpatch.evaluation.gate.recording import Recording
from glmpatch.evaluation.gate.tolerance import EXACT, tolerance_for

_MEASURES = {
    "drift": "median drift",
    "kl": "mean KL",
    "flipped": "share of changed top-1 tokens",
    "lost": "share of top-1 tokens that left the top 5",
}


@dataclass(frozen=True)
class Row:
    group: str
    positions: int
    measured: Distance
    limit: Distance


@dataclass(frozen=True)
class Verdict:
    candidate: str
    reference: str
    tolerance: str
    exact_match_rate: float
    top1_agreement: float
    kl: float
    rows: list[Row]
    failures: list[str]
    notes: list[str]

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def summary(self) -> str:
        return (
            f"Exact-match rate {self.exact_match_rate:.1%}, "
            f"top-1 agreement {self.top1_agreement:.1%}, mean KL {self.kl:.3g} nats"
        )

    def __str__(self) -> str:
        lines = [
            f"{printable(self.candidate)} against {printable(self.reference)}",
            self.summary,
            f"Tolerance, in brackets: {self.tolerance}",
            f"{'':35}{'positions':>10}{'top-1':>18}{'in top 5':>18}{'KL':>22}{'drift':>20}",
        ]
        for row in self.rows:
            got, limit = row.measured, row.limit
            lines.append(
                f"{row.group:35}{row.positions:>10}"
                + f"{1 - got.flipped:.1%} ({1 - limit.flipped:.1%})".rjust(18)
                + f"{1 - got.lost:.1%} ({1 - limit.lost:.1%})".rjust(18)
                + f"{got.kl:.2e} ({limit.kl:.2e})".rjust(22)
                + f"{got.drift:.4f} ({limit.drift:.4f})".rjust(20)
            )
        lines += [printable(note) for note in self.notes]
        lines += [f"FAILED: {failure}" for failure in self.failures] or ["The gate passed."]
        return "\n".join(lines)


def judge(reference: Recording, candidate: Recording, *, exact: bool = False) -> Verdict:
    reference.check_comparable(candidate)
    tolerance = EXACT if exact else tolerance_for(reference)
    groups = distances_by_group(reference.prompt_set, reference.answers, candidate.answers)
    rows = [
        Row(str(group), len(found), summarise(found), tolerance.limit(group, len(found)))
        for group, found in groups.items()
    ]
    failures = [
        f"{row.group}: the {label} is {got:.3g}, over the limit of {limit:.3g}."
        for row in rows
        for name, label in _MEASURES.items()
        if (got := getattr(row.measured, name)) > (limit := getattr(row.limit, name))
    ]
    pairs = [
        pair
        for batches in zip(reference.answers, candidate.answers, strict=True)
        for pair in zip(*batches, strict=True)
    ]
    matches = sum(first.tokens == second.tokens for first, second in pairs)
    if exact and (differing := sum(first != second for first, second in pairs)):
        failures.append(f"{differing} of {len(pairs)} answers are not identical.")
    if all(group.phase == PREFILL for group in groups):
        failures.append("No decode position could be compared.")
    if any(first.echoed and len(first.echoed) != len(second.echoed) for first, second in pairs):
        failures.append("The server scored other prompt positions than the reference did.")
    if unlikely := sum(
        top.get(token) != max(top.values())
        for _, answer in pairs
        for token, top in zip(answer.tokens, answer.top, strict=True)
    ):
        failures.append(f"{unlikely} greedy tokens are not the server's own likeliest token.")
    overall = summarise([d for found in groups.values() for d in found])
    return Verdict(
        candidate=candidate.source,
        reference=reference.source,
        tolerance=tolerance.source,
        exact_match_rate=matches / len(pairs),
        top1_agreement=1 - overall.flipped,
        kl=overall.kl,
        rows=rows,
        failures=failures,
        notes=reference.prompt_set.notes,
    )
