"""The time that a start has for tuning, for its checks and for another try."""

import time

from glmpatch import envs
from glmpatch.serving.config import ServeConfig
from glmpatch.serving.watch import Watch

_TUNING_SHARE = 0.25
# From imports to the ready line, with cold caches and no weights to read: one rank on an H200.
_PATCHED_S, _STOCK_S = 423.0, 265.0
# After its weights have loaded a try gets at least this, and this long after its last compiler.
_MIN_WARM_UP_S, _AFTER_COMPILING_S = 600.0, 60.0
_ASSUMED_BYTES_PER_S = 1e9


class Budget:
    """It begins now. A start that is slow but sound may overrun it: a second would be no faster."""

    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds
        self.tuning_s = _TUNING_SHARE * seconds

    def fits(self, tries: int, like: Watch) -> bool:
        """Whether there is time for so many more, if they load as that one did."""
        return time.monotonic() + tries * _try_s(like) <= self._end

    def must_give_up(self, watch: Watch) -> bool:
        """Whether a try that drags on must end now, for stock to be ready in time.

        Stock would wait for the same weights and for most of the same compilers.
        """
        if not watch.loaded_at or self.fits(1, watch):
            return False
        latest = self._end - _try_s(watch)
        is_compiling = time.monotonic() < watch.helped_at + _AFTER_COMPILING_S
        return latest >= watch.loaded_at + _MIN_WARM_UP_S and not is_compiling


def estimate_line(weight_bytes: int, config: ServeConfig) -> str:
    """For the doctor."""
    from glmpatch.serving.planning import needs_tuning  # A dry run must not wait for the tuner.

    budget_s, reading_s = config.env.start_s, weight_bytes / _ASSUMED_BYTES_PER_S
    parts = {
        f"to read the weights at {_ASSUMED_BYTES_PER_S / 1e9:g} GB/s": reading_s,
        "to compile and capture": _PATCHED_S if config.patches else _STOCK_S,
    }
    if needs_tuning(config):
        parts["at most to tune"] = _TUNING_SHARE * budget_s
    first_s = sum(parts.values())
    shown = ", ".join(f"{seconds / 60:.0f} {what}" for what, seconds in parts.items())
    line = f"estimate: a cold start takes {first_s / 60:.0f} minutes ({shown})"
    if config.patches and config.may_fall_back:
        line += f", or {(first_s + reading_s + _STOCK_S) / 60:.0f} if it must fall back to stock"
    return f"{line}; {envs.START_S} allows {budget_s / 60:.0f}"


def _try_s(like: Watch) -> float:
    return (like.loaded_at or time.monotonic()) - like.began + _STOCK_S
