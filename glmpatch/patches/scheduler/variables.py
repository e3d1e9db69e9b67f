"""The policies' settings, from the environment."""

import os
from collections.abc import Callable
from typing import Any

from glmpatch.errors import GlmpatchError


def passing_share() -> float:
    """The share of the KV cache that requests may fill while `short_first` changes their order.

    In a fuller cache any change of order also changes what is evicted, for better or worse.
    """
    return _number("GLMPATCH_PASSING_SHARE", 1 / 3, 1, "a number above 0 and below 1")


def check_share(original: Callable[[Any], None]) -> Callable[[Any], None]:
    """Wraps a step of vLLM's configuration, to find a typo before the weights load."""
    passing_share()
    return original


def _number(name: str, default: float, limit: float, wanted: str) -> float:
    text = os.environ.get(name, "").strip()
    try:
        if 0 < (value := float(text or default)) < limit:
            return value
    except ValueError:
        pass
    raise GlmpatchError(f"{name} must be {wanted}, not {text!r}.")
