"""Which patches the environment asks for."""

from collections.abc import Sequence

from glmpatch.envs import DISABLE, ENABLE, Env
from glmpatch.errors import GlmpatchError, printable
from glmpatch.patching.record import Patch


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
