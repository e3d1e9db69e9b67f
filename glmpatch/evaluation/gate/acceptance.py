"""How many of MTP's drafts a server accepts. A fault in the draft path shows nowhere else."""

import math
from collections import Counter
from dataclasses import dataclass

from glmpatch.evaluation.client import Client
from glmpatch.evaluation.gate.prompts import LONG_BEYOND

_VERIFIED = "vllm:spec_decode_num_verified_tokens_per_pos_total"
_ACCEPTED = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
# The share of accepted drafts that a correct server may lose, as with a cheapened draft.
_ALLOWED_LOSS = 0.05
_DEVIATIONS = 3

Counters = Counter[tuple[str, str]]


@dataclass(frozen=True)
class Drafts:
    """At one position in a row of drafts. A draft is accepted only with all those before it."""

    verified: int
    accepted: int

    @property
    def rate(self) -> float:
        return self.accepted / self.verified


Acceptance = list[Drafts]
"""By position, as far as the server drafted: empty if MTP is on and drafted nothing."""


@dataclass(frozen=True)
class AcceptanceRow:
    """`position` counts from 1. `measured` must not be below `limit`."""

    position: int
    drafts: int
    measured: float
    reference: float
    limit: float
    long: bool

    @property
    def name(self) -> str:
        return f"draft {self.position}" + f" at a context over {LONG_BEYOND}" * self.long


def read_counters(client: Client) -> Counters:
    """vLLM's counts of drafts, by name and position. Empty with no MTP or no /metrics."""
    found: Counters = Counter()
    for sample in client.samples():
        if sample.name in (_VERIFIED, _ACCEPTED):
            found[sample.name, sample.labels.get("position", "")] += int(sample.value)
    return found


def between(before: Counters, after: Counters) -> Acceptance | None:
    """None if the server does not count drafts."""
    if (_VERIFIED, "0") not in before or (_VERIFIED, "0") not in after:
        return None
    gained, found = after - before, Acceptance()
    while verified := gained[_VERIFIED, str(len(found))]:
        found.append(Drafts(verified, min(verified, gained[_ACCEPTED, str(len(found))])))
    return found


def compare(
    reference: Acceptance | None, candidate: Acceptance | None, *, long: bool
) -> list[AcceptanceRow]:
    """Position by position, so that the two may draft rows of different lengths."""
    rows = []
    pairs = zip(reference or (), candidate or (), strict=False)
    for position, (expected, found) in enumerate(pairs, 1):
        pooled = (expected.accepted + found.accepted) / (expected.verified + found.verified)
        deviation = math.sqrt(pooled * (1 - pooled) * (1 / expected.verified + 1 / found.verified))
        limit = max(0.0, (1 - _ALLOWED_LOSS) * expected.rate - _DEVIATIONS * deviation)
        rows.append(AcceptanceRow(position, found.verified, found.rate, expected.rate, limit, long))
    return rows


def overall(acceptance: Acceptance) -> float:
    """The share of all drafted tokens that were accepted."""
    return sum(each.accepted for each in acceptance) / sum(each.verified for each in acceptance)
