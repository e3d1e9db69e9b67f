"""Step cost, learned from the steps that have run."""

import operator
from collections import deque
from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np

_Step = TypeVar("_Step")
_TRUSTED_AFTER = 3
_RIDGE = 1e-5
# NumPy is the dear part, so it waits while the predictions hold.
_REFIT_EVERY = 8
_SURPRISE = 0.05


class CostModel:
    """A running fit of seconds = weights . features, with no negative weight.

    It minimises relative error, so a stall such as a late compile barely moves it.
    """

    def __init__(self, size: int, memory: int) -> None:
        """An observation fades over about `memory` later ones."""
        self._keep = 1 - 1 / memory
        # Sums of outer products of (features..., seconds).
        self._moments = np.zeros((size + 1, size + 1))
        self._pending: list[tuple[float, ...]] = []  # (features..., seconds, scale)
        self._seen = 0
        self.weights = [0.0] * size
        self.trusted = False

    def predict(self, features: Sequence[float]) -> float:
        return sum(map(operator.mul, self.weights, features))

    def observe(self, features: Sequence[float], seconds: float) -> None:
        # Scaled by the time alone, one step that was seen too early would outweigh many.
        expected = self.predict(features)
        scale = max(seconds, min(expected, 2 * seconds), 1e-4)
        self._pending.append((*features, seconds, scale))
        self._seen += 1
        self.trusted = self._seen >= _TRUSTED_AFTER
        if self._seen % _REFIT_EVERY == 0 or abs(expected - seconds) > _SURPRISE * seconds:
            self._fit()

    def _fit(self) -> None:
        pending, self._pending = np.array(self._pending), []
        rows = pending[:, :-1] / pending[:, -1:]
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
