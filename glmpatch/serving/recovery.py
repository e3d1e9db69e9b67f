"""What a start leaves out after a failure, and its record of that for the next start."""

import contextlib
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

import glmpatch
import glmpatch_kernels
from glmpatch.checkpoint.audit import has_unequal_scales
from glmpatch.errors import GlmpatchError
from glmpatch.host import secrets
from glmpatch.host.exits import say
from glmpatch.host.files import make_writable, read_stored, write_json
from glmpatch.patches.start_check import START_CHECK
from glmpatch.patching.checks import installed_vllm_version
from glmpatch.plan.store import cache_folder
from glmpatch.serving.config import ServeConfig
from glmpatch.serving.flags import words_of
from glmpatch.serving.registry import Dropped
from glmpatch.serving.watch import Failure

# Stock answers wrongly without it, on a checkpoint whose gate and up scales differ.
_CORRECTION = "gate_up_scales"
# Words in the names of flags and variables that cannot change whether the model comes up.
_IRRELEVANT = {"port", "host", "ssl", "log", "logging", "served", "timeout"}
_RELEVANT_VARIABLES = ("VLLM_", "NCCL_", "FLASHINFER_", "PYTORCH_", "TRITON_")


class _Cause(BaseModel):
    patch: str | None
    kind: str
    cause: str


class _Record(BaseModel):
    format: Literal["glmpatch-failures/1"] = "glmpatch-failures/1"
    dropped: list[_Cause]


class Recovery:
    """`dropped` begins with what earlier starts of the same server have found."""

    def __init__(self, asked: ServeConfig) -> None:
        self._asked = asked
        self._path = cache_folder() / "failures" / f"{_key(asked)}.json"
        self._suspected: list[Dropped] = []  # until a later try comes up
        self._has_retried = False
        self._recalled = self._recall()
        self.dropped = list(self._recalled)

    @property
    def is_last_try(self) -> bool:
        return any(each.patch is None for each in self.dropped)

    def config(self) -> ServeConfig:
        """That of the next try."""
        asked = self._asked
        names = set(asked.patches) if self.is_last_try else {str(d.patch) for d in self.dropped}
        if _CORRECTION in names and has_unequal_scales(asked.model.require_folder()):
            say(f"{_CORRECTION} stays on, since stock vLLM would misread this checkpoint")
            return asked.without(sorted(names - {_CORRECTION}))
        return asked.stock() if self.is_last_try else asked.without(sorted(names))

    def is_worth_a_try(self, failure: Failure) -> bool:
        """After a failure of ours, another may only be what that one has left behind."""
        return failure.may_be_ours or (self._has_retried and failure.kind != "stopped")

    def drop(self, failure: Failure, *, has_time_for_two: bool) -> None:
        """The patches at fault, if they are known and this was the first try. Otherwise all."""
        at_fault = [name for name in failure.patches if name in self._asked.patches]
        if START_CHECK.name in at_fault:  # The others would serve unchecked.
            at_fault = []
        stock = Dropped(None, failure.kind, failure.cause)
        found = [stock._replace(patch=name) for name in at_fault] or [stock]
        self.dropped += found
        if failure.may_be_ours and failure.may_recur:
            self._suspected += found
        if at_fault and (self._has_retried or not has_time_for_two):
            self.dropped.append(stock)
        self._has_retried = True
        if self.is_last_try:
            say("FALLING BACK TO STOCK vLLM")
        else:
            say(f"STARTING AGAIN WITHOUT {', '.join(at_fault)}")

    def remember(self) -> None:
        """Call it once a try has come up, which shows that the earlier failures were ours."""
        if not self._suspected:
            return
        known = (*self._recalled, *self._suspected)
        causes = [_Cause(patch=each.patch, kind=each.kind, cause=each.cause) for each in known]
        try:
            make_writable(self._path.parent)
            write_json(self._path, _Record(dropped=causes).model_dump(), private=True)
        except GlmpatchError as error:
            say(f"the next start will not know of this failure: {error}")
        else:
            say(f"later starts leave out what failed. To try it again, delete {self._path}")

    def _recall(self) -> list[Dropped]:
        """A record that cannot be read only costs another try."""
        with contextlib.suppress(GlmpatchError):
            record = read_stored(_Record, self._path, "record of failures", "")
            known = (None, *self._asked.patches)
            dropped = [Dropped(c.patch, c.kind, c.cause, True) for c in record.dropped]
            if dropped := [each for each in dropped if each.patch in known]:
                names = ", ".join(each.patch or "all patches" for each in dropped)
                say(f"leaving out {names}, after a failed start. To try again, delete {self._path}")
            return dropped
        return []


def _key(config: ServeConfig) -> str:
    """Covers whatever might make the same start end otherwise."""
    flags = [flag for flag in config.args.flags if _is_relevant(flag.dest)]
    variables = config.environ().items()
    case = [
        [(gpu.name, gpu.total_bytes, gpu.driver) for gpu in config.gpus],
        [installed_vllm_version(), _code_hash([glmpatch.__file__, glmpatch_kernels.__file__])],
        [str(config.model.folder), config.model_config, config.patches, config.env.plan],
        words_of(flags),
        {n: v for n, v in variables if n.startswith(_RELEVANT_VARIABLES) and _is_relevant(n)},
    ]
    text = json.dumps(secrets.hide_in_json(case), sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _is_relevant(name: str) -> bool:
    return not secrets.is_secret(name) and _IRRELEVANT.isdisjoint(name.lower().split("_"))


def _code_hash(packages: Sequence[str]) -> str:
    """The version alone would miss a mended checkout or bundle, and a new shipped plan."""
    digest = hashlib.sha256()
    for folder in (Path(each).parent for each in packages):
        for path in sorted([*folder.rglob("*.py"), *folder.rglob("*.json")]):
            with contextlib.suppress(OSError):
                digest.update(path.read_bytes())
    return digest.hexdigest()
