"""Turns --sweep options into the flag settings to try."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence

from glmpatch.errors import GlmpatchError

CHUNK_FLAG = "max-num-batched-tokens"
CHUNK_SWEEP = f"{CHUNK_FLAG}=2048,4096,8192,16384,32768"


def points(sweeps: Sequence[str]) -> list[dict[str, str]]:
    """Every combination of the values. With no sweep, that is one point with no flags."""
    axes = dict(map(_axis, sweeps))
    if len(axes) < len(sweeps):
        raise GlmpatchError("A flag is swept twice: give all its values in one --sweep.")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def arguments(point: Mapping[str, str]) -> list[str]:
    switches = {"true": "--{}", "false": "--no-{}"}
    return [
        switches[value].format(flag) if value in switches else f"--{flag}={value}"
        for flag, value in point.items()
    ]


def _axis(sweep: str) -> tuple[str, list[str]]:
    flag, _, text = (part.strip() for part in sweep.partition("="))
    usage = f"--sweep takes FLAG=A,B,C, or FLAG=[...] with a JSON list, not {sweep!r}."
    try:
        listed = json.loads(text if text[:1] == "[" else f"[{text}]") if text[:1] in "[{" else None
    except ValueError as error:
        raise GlmpatchError(usage) from error
    values = [
        value.strip() if isinstance(value, str) else json.dumps(value)
        for value in (text.split(",") if listed is None else listed)
    ]
    flag = flag.lstrip("-").replace("_", "-") if "." not in flag else flag.lstrip("-")
    if not (re.fullmatch(r"[a-z][\w.-]*", flag) and values and all(values)):
        raise GlmpatchError(usage)
    if flag == CHUNK_FLAG and not all(re.fullmatch(r"[1-9]\d*", value) for value in values):
        raise GlmpatchError(f"Chunk sizes are whole numbers with no separators, not {text!r}.")
    return flag, list(dict.fromkeys(values))
