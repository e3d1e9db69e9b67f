"""Which patches the environment asks for."""

import os
from collections.abc import Mapping, Sequence

from glmpatch.errors import GlmpatchError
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


def selected(patches: Sequence[Patch]) -> tuple[Patch, ...]:
    """The patches that GLMPATCH, GLMPATCH_ENABLE and GLMPATCH_DISABLE leave on."""
    enabled, disabled = _names("GLMPATCH_ENABLE", patches), _names("GLMPATCH_DISABLE", patches)
    if not patching_is_on():
        return ()
    return tuple(
        patch
        for patch in patches
        if (patch.default_on or patch.name in enabled) and patch.name not in disabled
    )


def is_asked_for(patch: str, environment: Mapping[str, str] = os.environ) -> bool:
    """Whether GLMPATCH_ENABLE names the patch."""
    return patch in _words(environment.get("GLMPATCH_ENABLE", ""))


def _words(text: str) -> set[str]:
    return set(text.replace(",", " ").split())


def _names(variable: str, patches: Sequence[Patch]) -> set[str]:
    names = _words(os.environ.get(variable, ""))
    known = [patch.name for patch in patches]
    if unknown := names.difference(known):
        raise GlmpatchError(
            f"{variable} names no such patch: {', '.join(sorted(unknown))}. "
            f"The patches are: {', '.join(known)}."
        )
    return names
