"""How far from the reference a correct server may be."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass

from glmpatch.errors import printable
from glmpatch.evaluation.gate.measures import PHASES, Distance, Group, distances_by_group, summarise
from glmpatch.evaluation.gate.prompts import LONG_BEYOND, SPARSE_BEYOND
from glmpatch.evaluation.gate.recording import Recording

# A server may drift this many times as far as the second correct configuration does.
_MARGIN = 2.5
# BF16 rounding alone does this much, even if two configurations happen to sum in one order.
_MIN_NOISE = Distance(drift=0.008, kl=2e-5, flipped=0.01, lost=0.0)
_ENOUGH_POSITIONS = 30
# Public measurements of GLM-5.2 NVFP4 against BF16: KL 0.102 with W4A4, top-1 agreement 93.4%.
_PUBLISHED = Distance(drift=math.inf, kl=0.102, flipped=0.066, lost=0.066)
_PUBLISHED_MARGIN = 2.0
# No limit grows past this, whatever the reference does. Two right servers of one checkpoint are
# closer than NVFP4 may be to BF16; such a KL goes with about this drift, and with so many changed
# top tokens where, as in the gate's prompts, several are about as likely.
_CEILING = Distance(
    drift=0.5,
    kl=_PUBLISHED_MARGIN * _PUBLISHED.kl,
    flipped=0.3,
    lost=0.02,
)


@dataclass(frozen=True)
class Tolerance:
    source: str
    expected: dict[Group, Distance]
    exact: bool = False
    ceiling: Distance = _CEILING

    def noise(self, group: Group) -> Distance:
        """The limit over very many positions, under the ceiling."""
        return Distance(*map(min, astuple(self.expected[group]), astuple(self.ceiling)))

    def limit(self, group: Group, positions: int) -> Distance:
        """Widen the limit by the chance variation of so many positions."""
        limit, noise = self.expected[group], self.noise(group)
        if self.exact:
            return limit
        few = max(1.0, _ENOUGH_POSITIONS / positions)
        return Distance(
            drift=min(limit.drift * few, self.ceiling.drift * math.sqrt(few)),
            kl=min(limit.kl * few, self.ceiling.kl * math.sqrt(few)),
            flipped=_with_chance(noise.flipped, positions),
            lost=_with_chance(noise.lost, positions),
        )


_GROUPS = [Group.at(n + 1, phase) for n in (0, SPARSE_BEYOND, LONG_BEYOND) for phase in PHASES]
EXACT = Tolerance("none (--exact)", dict.fromkeys(_GROUPS, Distance(0, 0, 0, 0)), exact=True)
WIDEST = Tolerance("the ceiling", dict.fromkeys(_GROUPS, _CEILING))


def tolerance_for(reference: Recording) -> Tolerance:
    if reference.bf16:
        limit = Distance(*(_PUBLISHED_MARGIN * value for value in astuple(_PUBLISHED)))
        source = f"{_PUBLISHED_MARGIN:g} times the published distance of NVFP4 from BF16"
        return Tolerance(source, dict.fromkeys(_GROUPS, limit), ceiling=limit)

    noise: dict[Group, list[Distance]] = {}
    if reference.calibration:
        groups = distances_by_group(
            reference.prompt_set, reference.answers, reference.calibration.answers
        )
        # A position with the same bits on both sides says nothing about the size of the noise.
        noise = {group: [d for d in found if d.drift] for group, found in groups.items()}
    pooled = [d for found in noise.values() for d in found]
    if reference.calibration and len(pooled) >= _ENOUGH_POSITIONS:
        source = (
            f"{_MARGIN:g} times the reference's distance from "
            f"{printable(reference.calibration.source)}, up to a ceiling"
        )
    else:
        source = "BF16 rounding only; no differing second configuration was seen (--calibration)"

    expected = {}
    for group in _GROUPS:
        # Prefill and decode read the same cache, so each may show noise that all can have.
        samples = [
            found
            for other, found in noise.items()
            if other.sparse == group.sparse and other.long <= group.long
        ]
        worst = _worst([*samples, pooled])
        expected[group] = Distance(
            drift=_MARGIN * worst.drift,
            kl=_MARGIN**2 * worst.kl,  # KL grows with the square of a small change.
            flipped=_MARGIN * worst.flipped,
            lost=_MARGIN * worst.lost,
        )
    return Tolerance(source, expected)


def _worst(samples: Sequence[Sequence[Distance]]) -> Distance:
    found = [summarise(sample) for sample in samples if len(sample) >= _ENOUGH_POSITIONS]
    return Distance(*map(max, zip(*map(astuple, [_MIN_NOISE, *found]), strict=True)))


def _with_chance(rate: float, positions: int) -> float:
    """Allow three standard deviations of a count, and three more cases for rates near zero."""
    count = rate * positions
    return min(1.0, (count + 3 * math.sqrt(count) + 3) / positions)
