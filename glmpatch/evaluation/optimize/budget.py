"""The time that `glmpatch optimize` may take, over all its attempts."""

import contextlib
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass, field


class OutOfTime(KeyboardInterrupt):
    """Unwinds as Ctrl-C does: servers are stopped, and asyncio does not swallow it."""


@dataclass
class Budget:
    minutes: float
    price_per_hour: float
    earlier_s: float = 0.0
    _began: float = field(default_factory=lambda: time.monotonic())

    @property
    def spent_s(self) -> float:
        return self.earlier_s + time.monotonic() - self._began

    @property
    def left_s(self) -> float:
        return 60 * self.minutes - self.spent_s

    def in_words(self, seconds: float) -> str:
        return f"{seconds / 60:,.1f} minutes (${seconds / 3600 * self.price_per_hour:,.2f})"

    def __str__(self) -> str:
        earlier = f" Earlier attempts spent {self.in_words(self.earlier_s)} of it."
        return (
            f"Budget: {self.in_words(60 * self.minutes)} at ${self.price_per_hour:,.2f} an hour."
            + (earlier if self.earlier_s else "")
        )

    @contextlib.contextmanager
    def enforced(self, keep_s: float = 0.0) -> Iterator[None]:
        """Raise OutOfTime in the block once only `keep_s` is left."""

        def interrupt(*_: object) -> None:
            raise OutOfTime

        if self.left_s <= keep_s:
            raise OutOfTime
        previous = signal.signal(signal.SIGALRM, interrupt)
        try:
            # Never 0, which would mean no limit, and never more than the timer can hold.
            signal.setitimer(signal.ITIMER_REAL, min(max(self.left_s - keep_s, 1e-3), 1e8))
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, previous)
