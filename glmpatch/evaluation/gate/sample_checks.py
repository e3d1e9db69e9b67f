"""Judges whether samples follow the distributions that their server scores them with."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from glmpatch.errors import printable
from glmpatch.evaluation.gate.measures import Distance
from glmpatch.evaluation.gate.recording import Sample

_NEAR = 0.5  # Nats. Prefill and decode round differently, so a near-tie may fall either way.
_MIN_LOST = 0.01
_CHANCE = 1e-5  # That a right server crosses one limit. There are twelve.
_PLAIN = "With no log-probabilities"
_MEASURES = ("near the likeliest", "among the likeliest")
# Parsers and detokenizers may hold back or drop what follows these.
_MARKUP = re.compile(r"[<\[\ufffd]")


class _Share(NamedTuple):
    """How many of some tokens meet a measure, and the bounds on their mean chance to."""

    tokens: int
    measured: float
    low: float
    high: float


@dataclass(frozen=True)
class SamplingRow:
    """A share of tokens. Their scores give `expected`, and `limits` adds noise and chance."""

    kind: str
    measure: str
    tokens: int
    measured: float
    reference: float | None
    expected: tuple[float, float]
    limits: tuple[float, float]

    @property
    def passed(self) -> bool:
        return self.limits[0] <= self.measured <= self.limits[1]

    def __str__(self) -> str:
        least, most = self.limits
        return (
            f"{_PLAIN}, {printable(self.kind)}: {self.measured:.1%} of {self.tokens} tokens are "
            f"{self.measure} ({least:.1%} to {most:.1%})"
        )


def compare(
    reference: Sequence[Sample], candidate: Sequence[Sample], noise: Distance
) -> list[SamplingRow]:
    """`noise` is how far right servers may differ. Where the reference strays, so may others."""
    from scipy.stats import binom  # Slow, and a dry run needs none.

    rows, theirs = [], _shares(reference)
    for (kind, measure), (count, share, low, high) in _shares(candidate).items():
        below = above = noise.flipped if measure == _MEASURES[0] else max(noise.lost, _MIN_LOST)
        if seen := theirs.get((kind, measure)):
            below += max(0, seen.low - seen.measured)
            above += max(0, seen.measured - seen.high)
        # Unequal chances spread a count less than their mean would, so the binomial bounds it.
        least = binom.ppf(_CHANCE, count, max(0, low - below))
        most = binom.isf(_CHANCE, count, min(1, high + above))
        limits = float(least / count), float(most / count)
        shown = seen.measured if seen else None
        rows.append(SamplingRow(kind, measure, count, share, shown, (low, high), limits))
    return rows


def _shares(samples: Sequence[Sample]) -> dict[tuple[str, str], _Share]:
    """By kind and measure."""
    found: dict[tuple[str, str], list[tuple[bool, float, float]]] = {}
    for each in samples:
        for own, top in zip(each.logprobs, each.top, strict=True):
            near, last = max(top) - _NEAR, min(top)
            if each.temperature:  # The last that is listed may tie with some that are not.
                draws = [(own > at, *_chance(each, top, at)) for at in (max(near, last), last)]
            else:
                draws = [(own >= at, 1.0, 1.0) for at in (near, min(near, last))]
            for measure, draw in zip(_MEASURES, draws, strict=True):
                found.setdefault((each.kind, measure), []).append(draw)
    return {
        key: _Share(len(draws), *map(fmean, zip(*draws, strict=True)))
        for key, draws in found.items()
    }


def _chance(sample: Sample, top: list[float], floor: float) -> tuple[float, float]:
    """The least and the most chance of drawing a token whose log-probability is over `floor`."""
    weight = {value: math.exp((value - max(top)) / sample.temperature) for value in top}
    inside = sum(weight[value] for value in top if value > floor)
    largest_outside = max(weight[value] for value in top if value <= floor)
    # The unlisted tokens weigh the most if each is as likely as the last that is listed.
    unlisted = max(0, 1 - sum(map(math.exp, top))) * weight[min(top)] / math.exp(max(min(top), -99))
    most = sum(weight[value] for value in top) + unlisted
    least = most if sample.temperature == 1 else most - unlisted
    # Top-p keeps its share of the weight, and at most one token more.
    kept = min(most, max(inside, sample.top_p * most + largest_outside))
    return inside / kept, min(1, inside / (sample.top_p * least))


def text_failures(reference: Sequence[Sample], candidate: Sequence[Sample]) -> Iterator[str]:
    """An answer must spell its tokens, in the field that the reference uses."""
    for number, ours in enumerate(candidate):
        theirs = reference[number] if number < len(reference) else None
        name = f"{_PLAIN}, {printable(ours.kind)}"
        if not (_spells_its_tokens(ours) or (theirs and not _spells_its_tokens(theirs))):
            yield f"{name}: the answer {printable(ours.fields)} is not {printable(ours.spelling)}"
        elif theirs and theirs.prompt != ours.prompt:
            yield f"{name}: the prompt became other tokens than on the reference."
        elif theirs and _opening(theirs) and _opening(ours):
            wanted, got = (next(iter(each.fields), "no field") for each in (theirs, ours))
            if got != wanted:
                yield f"{name}: the answer begins in {got}, and the reference's in {wanted}."


def _opening(sample: Sample) -> str:
    return "".join(_MARKUP.split(sample.spelling or "")[0].split())


def _spells_its_tokens(sample: Sample) -> bool:
    said = "".join("".join(sample.fields.values()).split())
    is_whole = sample.spelling is not None and not _MARKUP.search(sample.spelling)
    return said == _opening(sample) if is_whole else said.startswith(_opening(sample))
