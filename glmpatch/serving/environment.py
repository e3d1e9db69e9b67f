"""The variables that the launcher sets for vLLM, and those that say how strict a start is."""

import os
import re
import shutil
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from glmpatch.errors import GlmpatchError, printable
from glmpatch.patching import settings
from glmpatch.patching.record import Patch
from glmpatch.serving.arguments import ServeCommand

REQUIRE, FALLBACK = "GLMPATCH_REQUIRE", "GLMPATCH_FALLBACK"
_TIMEOUT = "VLLM_ENGINE_READY_TIMEOUT_S"
_DEFAULTS = {
    "HF_HUB_OFFLINE": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
    "VLLM_NO_USAGE_STATS": "1",
    # vLLM's own 600 s is too short for a cold load of 430 GiB.
    _TIMEOUT: "3600",
}
# vLLM's clock starts only after its imports, and its own message says more than ours.
_DEADLINE_MARGIN = 1.25


def offline_environment() -> dict[str, str]:
    """This process's environment, over the launcher's defaults."""
    return _DEFAULTS | dict(os.environ)


def use_own_venv() -> None:
    """Put this Python's programs first on PATH, since its venv need not be active.

    A `vllm` with no Python beside it is a wrapper that someone has put there on purpose.
    """
    own, found = Path(sys.executable).with_name("vllm"), shutil.which("vllm")
    is_wrapper = found and not Path(found).resolve().with_name("python3").exists()
    if own.exists() and found != str(own) and not is_wrapper:
        os.environ["PATH"] = f"{own.parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"


def take_variables(stored: Mapping[str, str]) -> None:
    """Those of a settings file win over the shell's, but GLMPATCH=off always means stock."""
    kept = {} if settings.patching_is_on() else {"GLMPATCH": "off"}
    os.environ.update({**stored, **kept})


@dataclass(frozen=True)
class StartRules:
    """`required` patches must be at work. With `fall_back`, stock replaces a start that fails."""

    required: tuple[str, ...]
    fall_back: bool
    deadline_s: float

    @classmethod
    def from_environment(cls, patches: Sequence[Patch]) -> "StartRules":
        required = tuple(dict.fromkeys(os.environ.get(REQUIRE, "").replace(",", " ").split()))
        known = [patch.name for patch in patches]
        if unknown := [name for name in required if name not in known]:
            raise GlmpatchError(
                f"{REQUIRE} names no such patch: {printable(', '.join(unknown))}. "
                f"The patches are: {', '.join(known)}."
            )
        fall_back = settings.switch(FALLBACK, default=False)
        if required and fall_back:
            raise GlmpatchError(f"{REQUIRE} forbids what {FALLBACK} allows. Set only one.")
        timeout = offline_environment()[_TIMEOUT]
        if not re.fullmatch("[1-9][0-9]{0,8}", timeout.strip()):
            raise GlmpatchError(f"{_TIMEOUT} must be a whole number of seconds, not {timeout!r}")
        return cls(required, fall_back, _DEADLINE_MARGIN * int(timeout))

    def check(
        self, command: ServeCommand, patches: Collection[str], obstacles: Mapping[str, str]
    ) -> None:
        """Refuse now what is already sure to break these rules."""
        if self.fall_back and command.cluster:
            raise GlmpatchError(
                f"{FALLBACK} works on one node only: several could not agree on when to fall back"
            )
        for name in self.required:
            if cause := obstacles.get(name) if name in patches else "it is switched off":
                raise GlmpatchError(f"{REQUIRE} names {name}, which will not run: {cause}")
