"""Which patches the environment asks for."""

import os
from collections.abc import Mapping, Sequence

from glmpatch.envs import DISABLE, ENABLE, Env
from glmpatch.errors import GlmpatchError, printable
from glmpatch.patching.record import Patch

_WORDS = {
    True: ("1", "on", "true", "yes"),
    False: ("0", "off", "false", "no"),
}


def switch(variable: str, *, default: bool) -> bool:
    """An on/off environment variable. A word that is neither is an error."""
    word = os.environ.get(variable, "").strip().lower()
    for value, words in _WORDS.items():
        if word in words:
            return value
    if word:
        raise GlmpatchError(f"{variable} must be on or off (1 or 0), not {word!r}")
    return default


def patching_is_on() -> bool:
    return switch("GLMPATCH", default=True)


def selected(patches: Sequence[Patch], env: Env | None = None) -> tuple[Patch, ...]:
    """The patches that GLMPATCH, GLMPATCH_ENABLE and GLMPATCH_DISABLE leave on."""
    env = env or Env.read()
    check_names(ENABLE, env.enable, patches)
    check_names(DISABLE, env.disable, patches)
    return tuple(
        patch
        for patch in patches
        if env.patching
        and (patch.default_on or patch.name in env.enable)
        and patch.name not in env.disable
    )


def check_names(variable: str, names: Sequence[str], patches: Sequence[Patch]) -> None:
    known = [patch.name for patch in patches]
    if unknown := [name for name in names if name not in known]:
        raise GlmpatchError(
            f"{variable} names no such patch: {printable(', '.join(unknown))}. "
            f"The patches are: {', '.join(known)}."
        )


def is_asked_for(patch: str, environment: Mapping[str, str] = os.environ) -> bool:
    """Whether GLMPATCH_ENABLE names the patch."""
    return patch in Env.read(environment).enable
