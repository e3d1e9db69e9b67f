"""Holds a recording against the reference, and says whether it passes and why."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import compress

from glmpatch.errors import printable
from glmpatch.evaluation.gate import acceptance, sample_checks
from glmpatch.evaluation.gate.acceptance import AcceptanceRow
from glmpatch.evaluation.gate.measures import (
    BATCHED,
    PREFILL,
    Distance,
    Group,
    distances_by_group,
    summarise,
)
from glmpatch.evaluation.gate.recording import Answers, Recording
from glmpatch.evaluation.gate.sample_checks import SamplingRow
from glmpatch.evaluation.gate.tolerance import EXACT, WIDEST, Tolerance, tolerance_for
from glmpatch.evaluation.target import SCALES_PATCH

_SAMPLED = Group.at(1, BATCHED)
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
    acceptance: list[AcceptanceRow] = field(default_factory=list)
    sampling: list[SamplingRow] = field(default_factory=list)
    stock_against_stock: bool = False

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
        lines += [
            f"MTP's {each.name}: {each.measured:.1%} of {each.drafts} accepted "
            f"({each.limit:.1%}); the reference accepted {each.reference:.1%}"
            for each in self.acceptance
        ]
        lines += map(str, self.sampling)
        lines += [printable(note) for note in self.notes]
        lines += [f"FAILED: {failure}" for failure in self.failures] or ["The gate passed."]
        if self.stock_against_stock:
            lines.append(
                "This was stock against stock: with no patch active, it says nothing of ours."
            )
        return "\n".join(lines)


def judge(reference: Recording, candidate: Recording, *, exact: bool = False) -> Verdict:
    reference.check_comparable(candidate)
    if exact:
        reference, candidate = map(_repeatable, (reference, candidate))
    calibrated = tolerance_for(reference)
    tolerance = EXACT if exact else calibrated
    groups = distances_by_group(reference.prompt_set, reference.answers, candidate.answers)
    rows = _rows(groups, tolerance)
    failures = [*reference_failures(reference), *_over_the_limit(rows)]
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
    if unlikely := _not_greedy(candidate.answers):
        failures.append(f"{unlikely} greedy tokens are not the server's own likeliest token.")
    drafts = acceptance.compare(reference.acceptance, candidate.acceptance, long=False)
    drafts += acceptance.compare(reference.long_acceptance, candidate.long_acceptance, long=True)
    failures += [
        f"MTP: {row.name} is accepted {row.measured:.1%} of the time, against the "
        f"reference's {row.reference:.1%} and a limit of {row.limit:.1%}."
        for row in drafts
        if row.measured < row.limit
    ]
    if reference.acceptance and candidate.acceptance == []:
        failures.append("MTP: it is switched on, but the server drafted nothing.")
    noise = calibrated.noise(_SAMPLED)
    sampling = sample_checks.compare(reference.samples, candidate.samples, noise)
    failures += [f"{row}." for row in sampling if not row.passed]
    failures += dict.fromkeys(sample_checks.text_failures(reference.samples, candidate.samples))
    if reference.samples and not candidate.samples:
        failures.append("The server did not say which tokens it wrote, as the reference did.")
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
        notes=[*reference.prompt_set.notes, *_notes(reference, candidate, drafts)],
        acceptance=drafts,
        sampling=sampling,
        stock_against_stock=candidate.patches == [] and not reference.patches,
    )


def _repeatable(recording: Recording) -> Recording:
    """Without the batches that overlap: timing decides their steps, and so their last bits."""
    prompts, second = recording.prompt_set, recording.calibration
    kept = [batch.arrival != "overlapping" for batch in prompts.batches]
    changes = {
        "prompt_set": replace(prompts, batches=list(compress(prompts.batches, kept))),
        "answers": list(compress(recording.answers, kept)),
        "calibration": second and replace(second, answers=list(compress(second.answers, kept))),
    }
    return recording.model_copy(update=changes)


def reference_failures(reference: Recording) -> list[str]:
    """Why this reference cannot vouch for any server. It may share the server's fault."""
    name = printable(reference.source)
    failures = []
    if unlikely := _not_greedy(reference.answers):
        failures.append(f"{unlikely} greedy tokens of {name} are not its own likeliest token.")
    rows = sample_checks.compare([], reference.samples, WIDEST.noise(_SAMPLED))
    failures += [f"{name} samples wrongly. {row}." for row in rows if not row.passed]
    if (second := reference.calibration) and not reference.bf16:
        groups = distances_by_group(reference.prompt_set, reference.answers, second.answers)
        sides = f"{name} and {printable(second.source)} disagree too much for both to be right"
        failures += [f"{sides}, in {where}" for where in _over_the_limit(_rows(groups, WIDEST))]
    return failures


def _rows(groups: dict[Group, list[Distance]], tolerance: Tolerance) -> list[Row]:
    return [
        Row(str(group), len(found), summarise(found), tolerance.limit(group, len(found)))
        for group, found in groups.items()
    ]


def _over_the_limit(rows: list[Row]) -> list[str]:
    return [
        f"{row.group}: the {label} is {got:.3g}, over the limit of {limit:.3g}."
        for row in rows
        for name, label in _MEASURES.items()
        if (got := getattr(row.measured, name)) > (limit := getattr(row.limit, name))
    ]


def _not_greedy(answers: Answers) -> int:
    return sum(
        top.get(token) != max(top.values())
        for batch in answers
        for answer in batch
        for token, top in zip(answer.tokens, answer.top, strict=True)
    )


def _notes(
    reference: Recording, candidate: Recording, drafts: list[AcceptanceRow]
) -> Iterator[str]:
    """What a pass does not show."""
    if reference.patches:
        yield f"The reference is not stock vLLM: it ran {', '.join(reference.patches)}."
    elif SCALES_PATCH in (candidate.patches or ()):
        yield "Gate and up have unequal scales, which a stock reference may have read wrongly."
    if not candidate.samples:
        yield "Requests with no log-probabilities were not judged: that needs vLLM's token ids."
    elif not reference.samples:
        yield "The reference holds no chats, so prompts and fields of chats were not compared."
    if not drafts:
        side = "server" if reference.acceptance else "reference"
        yield f"MTP's acceptance was not compared: the {side} counted no drafts."
    elif not any(row.limit for row in drafts):
        yield "The reference accepted too few drafts for a fault in the draft path to show."
