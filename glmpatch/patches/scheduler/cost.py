"""Step cost, learned from the steps that have run."""

import math
import operator
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np

_Step = TypeVar("_Step")
_TRUSTED_AFTER = 3
_RIDGE = 1e-5
# NumPy is the dear part, so it waits while the predictions hold.
_REFIT_EVERY = 8
_SURPRISE = 0.05
_TIMED_STEPS = 32  # the most that a mean time stands for
_HALF_LIFE = 512  # steps, of a timing's weight
_OUTLIER = 2  # a step this far from the fit was held up, or seen early after one that was
_MEDIAN_OF = 5  # steps, so that two late ones are outvoted
_FEATURES = 6


class Step(NamedTuple):
    """A step, as far as its cost is concerned."""

    decodes: int  # requests
    decode_tokens: int  # drafts included
    decode_context: float  # mean tokens in the cache
    prefill_tokens: float
    prefill_context: float  # tokens in the cache ahead of the chunk
    # A step's output leaves before it drafts, so that drafting is timed with the next step.
    drafted_before: int
    is_full: bool = False  # it spends the whole token budget, so the next will hold a prompt too

    @property
    def shape(self) -> tuple[int, int]:
        """The draft length, and the next of 1, 2, 3, 4, 6, 8, 12...: a batch is padded to those."""
        stride = 1 << max((self.decodes - 1).bit_length() - 2, 0)
        return self.drafted_before, -(-self.decodes // stride) * stride

    @property
    def features(self) -> tuple[float, ...]:
        """The root stands for the experts that a step reads, which more tokens come to share."""
        tokens = self.decode_tokens + self.prefill_tokens
        return (
            1.0,
            tokens / 1e2,
            math.sqrt(tokens) / 10,
            self.decode_tokens * self.decode_context / 1e7,
            self.prefill_tokens * self.prefill_context / 1e7,
            self.drafted_before / 5,
        )


class CostModel:
    """A running fit of seconds = weights . features, with no negative weight.

    It minimises relative error, so a stall such as a late compile barely moves it.
    """

    def __init__(self, size: int, memory: int) -> None:
        """An observation fades over about `memory` later ones."""
        self._keep = 1 - 1 / memory
        # Sums of outer products of (features..., seconds).
        self._moments = np.zeros((size + 1, size + 1))
        self._pending: list[tuple[float, ...]] = []  # (features..., seconds, expected)
        self._seen = 0
        self.weights = [0.0] * size
        self.trusted = False

    def predict(self, features: Sequence[float]) -> float:
        return sum(map(operator.mul, self.weights, features))

    def observe(self, features: Sequence[float], seconds: float) -> None:
        expected = self.predict(features)
        self._pending.append((*features, seconds, expected))
        self._seen += 1
        self.trusted = self._seen >= _TRUSTED_AFTER
        is_due = self._seen % _REFIT_EVERY == 0 or abs(expected - seconds) > _SURPRISE * seconds
        if self.trusted and is_due:
            self._fit()

    def _fit(self) -> None:
        pending, self._pending = np.array(self._pending), []
        seconds, expected = pending[:, -2:].T
        # After a pause of the host, the next step is done already, and seems to take no time.
        # Scaled by that alone, it would outweigh thousands.
        usual = np.where(expected > 0, expected, seconds.max())
        rows = pending[:, :-1] / np.maximum(seconds, usual).clip(1e-4)[:, None]
        fading = self._keep ** np.arange(len(rows))[::-1]
        self._moments = self._moments * self._keep ** len(rows) + (rows.T * fading) @ rows
        gram, target = self._moments[:-1, :-1].copy(), self._moments[:-1, -1].copy()
        # The ridge shares cost evenly among features that have only ever moved together.
        gram.flat[:: len(gram) + 1] = gram.diagonal() * (1 + _RIDGE) + 1e-9
        while min(weights := np.linalg.solve(gram, target).tolist()) < 0:
            dropped = int(np.argmin(weights * np.sqrt(gram.diagonal())))
            gram[dropped, :] = gram[:, dropped] = target[dropped] = 0
            gram[dropped, dropped] = 1
        self.weights = weights


@dataclass
class _Timing:
    """The mean step of one shape, over a running median.

    A length that is not in use is seldom timed, so a plain mean would keep one late step for long.
    """

    seconds: float = 0.0
    features: list[float] = field(default_factory=lambda: [0.0] * _FEATURES)
    _weight: float = 0.0
    _updated: int = 0
    _latest: list[tuple[Sequence[float], float]] = field(default_factory=list)

    def weight(self, now: int) -> float:
        return self._weight * 0.5 ** ((now - self._updated) / _HALF_LIFE)

    def add(self, features: Sequence[float], seconds: float, now: int, fit: CostModel) -> None:
        self._weight, self._updated = min(self.weight(now) + 1, _TIMED_STEPS), now
        pace = 1 if len(self._latest) < _MEDIAN_OF else 1 / self._weight
        self._latest = [*self._latest, (features, seconds)][-_MEDIAN_OF:]
        by_delay = sorted(self._latest, key=lambda step: step[1] - fit.predict(step[0]))
        # Of two, the faster: if that is wrong, its length gets chosen, and timed again.
        features, seconds = by_delay[(len(by_delay) - 1) // 2]
        self.seconds += pace * (seconds - self.seconds)
        pairs = zip(self.features, features, strict=True)
        self.features = [mean + pace * (each - mean) for mean, each in pairs]


class StepTimes:
    """Each shape is timed apart, since no one curve fits them all.

    The host bounds small batches, and large ones read every expert. A fit over all steps only
    fills the gaps, and carries a timing over to another context or prompt.
    """

    def __init__(self) -> None:
        self.fit = CostModel(size=_FEATURES, memory=512)
        self.variance = 0.0  # of one step's seconds, about what was expected of it
        self._timings: dict[tuple[int, int], _Timing] = defaultdict(_Timing)
        self._replayed: set[tuple[int, int]] = set()

    def observe(self, step: Step, seconds: float, now: int) -> None:
        """`now` counts steps."""
        shape, features = step.shape, step.features
        if shape not in self._replayed:  # A graph's first replay also uploads it.
            self._replayed.add(shape)
            return
        self.fit.observe(features, seconds)
        fit = self.fit.predict(features)
        if self.fit.trusted and fit / _OUTLIER < seconds < fit * _OUTLIER:
            self._timings[shape].add(features, seconds, now, self.fit)
            self.variance += ((seconds - self.seconds(step)) ** 2 - self.variance) / _TIMED_STEPS

    def seconds(self, step: Step) -> float:
        seconds, timing = self.fit.predict(step.features), self._timings[step.shape]
        fit = self.fit.predict(timing.features)
        return seconds * timing.seconds / fit if fit else seconds

    def weight(self, step: Step, now: int) -> float:
        """How many recent steps of its shape were timed."""
        return self._timings[step.shape].weight(now)


class StepTimer(Generic[_Step]):
    """Times steps that overlap in a queue and complete in order.

    A step's time runs from the previous completion to its own. That holds only if it was queued
    before that completion: otherwise the GPU stood idle for part of the interval.
    """

    def __init__(self) -> None:
        self._in_flight: deque[tuple[_Step, bool]] = deque()
        self._last_completion = 0.0

    def submitted(self, step: _Step) -> None:
        self._in_flight.append((step, bool(self._in_flight)))

    def completed(self, now: float) -> tuple[_Step, float | None]:
        """The oldest step, and its seconds if they are known."""
        step, was_queued = self._in_flight.popleft()
        seconds, self._last_completion = now - self._last_completion, now
        return step, seconds if was_queued else None
