"""Turns --sweep options into points to try: settings of vLLM's flags, patches and our variables."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence

from glmpatch import envs
from glmpatch.errors import GlmpatchError
from glmpatch.host import secrets
from glmpatch.patches import PATCHES
from glmpatch.patching.settings import selected
from glmpatch.serving.flags import check_values, parse_flags

Point = Mapping[str, str]
"""Values by name: a flag with no dashes in front, a patch, or GLMPATCH or a GLMPATCH_* variable."""

CHUNK_FLAG = "max-num-batched-tokens"
DRAFTS_FLAG = "spec-tokens"
CHUNK_SWEEP = f"{CHUNK_FLAG}=2048,4096,8192,16384,32768"
PATCH_LISTS = {"on": envs.ENABLE, "off": envs.DISABLE}
PATCH_NAMES = [patch.name for patch in PATCHES]
_STATES = {"on": "on", "true": "on", "1": "on", "off": "off", "false": "off", "0": "off"}


def axes(sweeps: Sequence[str]) -> dict[str, list[str]]:
    """The values for each name. They are checked now, not after hours of other points."""
    found = dict(map(_axis, sweeps))
    if len(found) < len(sweeps):
        raise GlmpatchError("A flag is swept twice: give all its values at once.")
    for name, values in found.items():
        for value in values:
            check_values(parse_flags(arguments({name: value})))
    return found


def points(sweeps: Sequence[str]) -> list[dict[str, str]]:
    """Every combination of the values. With no sweep, that is one point with no flags."""
    found = axes(sweeps)
    return [dict(zip(found, values, strict=True)) for values in itertools.product(*found.values())]


def arguments(point: Point) -> list[str]:
    """A dotted name is a key of a JSON option, and so takes true or false as its value."""
    switches = {"true": "--{}", "false": "--no-{}"}
    return [
        switches[value].format(flag)
        if value in switches and "." not in flag
        else f"--{flag}={value}"
        for flag, value in flags(point).items()
    ]


def environment(point: Point) -> dict[str, str]:
    """The variables to set. A patch is added to the lists that are set already."""
    variables = {name: value for name, value in point.items() if name.startswith(envs.PATCHING)}
    if switched := {name: state for name, state in point.items() if name in PATCH_NAMES}:
        env = envs.Env.read().updated(variables)
        for state, listed in (("on", env.enable), ("off", env.disable)):
            names = [name for name in listed if name not in switched]
            names += [name for name in switched if switched[name] == state]
            variables[PATCH_LISTS[state]] = ",".join(names)
    return variables


def flags(point: Point) -> dict[str, str]:
    return {name: value for name, value in point.items() if _is_flag(name)}


def _is_flag(name: str) -> bool:
    return not (name in PATCH_NAMES or name.startswith(envs.PATCHING))


def _axis(sweep: str) -> tuple[str, list[str]]:
    flag, _, text = (part.strip() for part in sweep.partition("="))
    if secrets.is_secret(f"--{flag.lstrip('-').replace('_', '-')}"):
        raise GlmpatchError(f"{flag} holds a key, which would end up in the report.")
    usage = f"Give NAME=A,B,C, or NAME=[...] with a JSON list, not {secrets.hide(sweep)!r}."
    try:
        listed = json.loads(text if text[:1] == "[" else f"[{text}]") if text[:1] in "[{" else None
    except ValueError as error:
        raise GlmpatchError(usage) from error
    values = [
        value.strip() if isinstance(value, str) else json.dumps(value)
        for value in (text.split(",") if listed is None else listed)
    ]
    if not (values and all(values)):
        raise GlmpatchError(usage)
    if any(secrets.hide(value) != value for value in values):
        raise GlmpatchError(f"A value of {flag} holds a key, which would end up in the report.")
    if not _is_flag(flag):
        return flag, list(dict.fromkeys(_our_value(flag, value) for value in values))
    flag = flag.lstrip("-").replace("_", "-") if "." not in flag else flag.lstrip("-")
    if not re.fullmatch(r"[a-z][\w.-]*", flag):
        raise GlmpatchError(usage)
    if flag == CHUNK_FLAG and not all(re.fullmatch(r"[1-9]\d*", value) for value in values):
        raise GlmpatchError(f"Chunk sizes are whole numbers with no separators, not {text!r}.")
    return flag, list(dict.fromkeys(values))


def _our_value(name: str, value: str) -> str:
    if name in (envs.PATCHING, *PATCH_NAMES):
        if value.lower() not in _STATES:
            raise GlmpatchError(f"{name} is on or off, not {value!r}.")
        return _STATES[value.lower()]
    if name == envs.FALLBACK:
        raise GlmpatchError(f"{name} cannot be swept: a server that is measured never falls back.")
    if name not in vars(envs).values():
        raise GlmpatchError(f"{name} is not one of glmpatch's variables.")
    selected(PATCHES, envs.Env.read({name: value}))  # Both refuse a bad value.
    return value
