"""How far two sets of answers are apart, wherever both saw the same tokens."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from glmpatch.evaluation.gate.prompts import LONG_BEYOND, SPARSE_BEYOND, PromptSet
from glmpatch.evaluation.gate.recording import Answers, Distribution

PREFILL, ALONE, BATCHED = "prefill", "decode alone", "decode batched"
_BY_ARRIVAL = {"alone": "steps by size", "overlapping": "mixed steps"}
PHASES = (PREFILL, ALONE, BATCHED, *_BY_ARRIVAL.values())
_TINY = 1e-6  # FP32 log-probabilities do not resolve a smaller remainder.


@dataclass(frozen=True, order=True)
class Group:
    """Positions that run the same kernels. A fault in one group must not drown in the others."""

    sparse: bool
    phase: str
    long: bool = False

    @classmethod
    def at(cls, context: int, phase: str) -> "Group":
        return cls(context > SPARSE_BEYOND, phase, context > LONG_BEYOND)

    def __str__(self) -> str:
        if self.long:
            return f"{self.phase}, context over {LONG_BEYOND}"
        return f"{self.phase}, context {'over' if self.sparse else 'up to'} {SPARSE_BEYOND}"


@dataclass(frozen=True)
class Distance:
    """At one position, or summarised over many: `drift` by its median, the rest by their means.

    drift: the mean absolute change in the log-probabilities of the reference's top tokens.
    kl: KL(reference, other) in nats; a lower bound, since only the top tokens are known.
    flipped: the likeliest tokens differ.
    lost: the reference's likeliest token is not among the other's top tokens at all.
    """

    drift: float
    kl: float
    flipped: float
    lost: float


def distance(reference: Distribution, other: Distribution) -> Distance:
    least = min(other.values())
    # A token that `other` does not list is at most as likely as its last: assume the nearest.
    theirs = [other.get(token, min(p, least)) for token, p in reference.items()]
    pairs = list(zip(reference.values(), theirs, strict=True))
    rest = 1 - _mass(reference.values())
    shared = _mass(other[token] for token in reference if token in other)
    other_rest = min(max(rest, 1 - _mass(theirs)), 1 - shared)
    buckets = [*pairs, (math.log(max(rest, _TINY)), math.log(max(other_rest, _TINY)))]
    best = _likeliest(reference)
    return Distance(
        drift=statistics.fmean([abs(p - q) for p, q in pairs]),
        # Each term is non-negative in this form, so truncation cannot cancel a difference.
        kl=sum(max(0, _probability(p) * (p - q - 1) + _probability(q)) for p, q in buckets),
        flipped=float(not best & _likeliest(other)),
        lost=float(not best & other.keys()),
    )


def summarise(distances: Sequence[Distance]) -> Distance:
    """A router near-tie moves a few positions far, a fault moves most: hence the median."""
    return Distance(
        drift=statistics.median(d.drift for d in distances),
        kl=statistics.fmean(d.kl for d in distances),
        flipped=statistics.fmean(d.flipped for d in distances),
        lost=statistics.fmean(d.lost for d in distances),
    )


def distances_by_group(
    prompt_set: PromptSet, reference: Answers, other: Answers
) -> dict[Group, list[Distance]]:
    groups = defaultdict(list)
    for batch, expected, actual in zip(prompt_set.batches, reference, other, strict=True):
        prefill, decode = PREFILL, ALONE if len(batch.prompts) == 1 else BATCHED
        if batch.arrival:
            prefill = decode = _BY_ARRIVAL[batch.arrival]
        for (_, length), first, second in zip(batch.prompts, expected, actual, strict=True):
            for context, (p, q) in enumerate(zip(first.echoed, second.echoed, strict=False), 1):
                groups[Group.at(context, prefill)].append(distance(p, q))
            for step, (p, q) in enumerate(zip(first.top, second.top, strict=False)):
                groups[Group.at(length + step, decode if step else prefill)].append(distance(p, q))
                if first.tokens[step] != second.tokens[step]:
                    break
    return dict(sorted(groups.items(), key=lambda item: (item[0].long, item[0])))


def _likeliest(distribution: Distribution) -> set[str]:
    """BF16 logits tie often, and either side of a tie is right."""
    best = max(distribution.values())
    return {token for token, value in distribution.items() if value == best}


def _mass(logprobs: Iterable[float]) -> float:
    return sum(map(_probability, logprobs))


def _probability(logprob: float) -> float:
    return math.exp(logprob) if logprob < 0 else 1.0
