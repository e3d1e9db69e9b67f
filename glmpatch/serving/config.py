"""Resolves a server's arguments, once, into the value that everything else takes."""

import contextlib
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from glmpatch import envs
from glmpatch.envs import Env
from glmpatch.errors import GlmpatchError
from glmpatch.host import secrets
from glmpatch.host.files import write_atomically
from glmpatch.host.gpus import Gpu
from glmpatch.ops.setup import Setup
from glmpatch.patches import PATCHES
from glmpatch.patches.api_key import API_KEY
from glmpatch.patching.builtin import LOADER, RECEIPTS
from glmpatch.patching.settings import check_names, selected
from glmpatch.serving.arguments import ServeArgs
from glmpatch.serving.defaults import fit_defaults
from glmpatch.serving.environment import READY_TIMEOUT, offline_environment
from glmpatch.serving.flags import Flag, words_of
from glmpatch.serving.model import Model, find_model, native_context, quantisation_method
from glmpatch.serving.unsupported import unsupported_reasons

HOOKS = (LOADER, RECEIPTS, API_KEY)
"""What every server has, also with GLMPATCH=off."""

# vLLM's clock starts only after its imports, and its own message says more than ours.
_DEADLINE_MARGIN = 1.25
_HIDDEN_BY_VLLM = ("api_key", "hf_token", "watermark_config")  # in its log


@dataclass(frozen=True, kw_only=True, repr=False)
class ServeConfig:
    """A server as it will start. `notes` say where that departs from what was asked, and why."""

    asked: ServeArgs
    gpus: tuple[Gpu, ...]
    model: Model
    args: ServeArgs  # with the defaults fitted
    patches: tuple[str, ...]  # those that are switched on
    unsupported: Mapping[str, str]  # those of them that will stay stock, with the cause
    notes: tuple[str, ...]
    ranks: list[int]
    deadline_s: float  # for vLLM to be ready

    @property
    def env(self) -> Env:
        return self.args.env

    @property
    def model_config(self) -> dict[str, Any]:
        return self.model.config_under(self.args)

    @property
    def setup(self) -> Setup:
        return self.args.setup(self.model_config)

    @property
    def address(self) -> tuple[str, int] | None:
        """Host and port, or None on a headless node."""
        if self.args.headless:
            return None
        if self.args.port is None:
            raise GlmpatchError("PORT is not set. Give the port to serve on, such as PORT=8000.")
        return self.args.host, self.args.port

    @property
    def cluster(self) -> str | None:
        """What the nodes of one server have in common, or None with one node."""
        return f"{self.args.master_addr}:{self.args.master_port}" if self.args.nnodes > 1 else None

    @property
    def may_fall_back(self) -> bool:
        """Whether a start that fails may be made again with fewer patches."""
        return self.env.fallback is not False and not (self.env.require or self.cluster)

    def with_env(self, env: Env) -> "ServeConfig":
        return resolve(replace(self.asked, env=env), self.gpus)

    def without(self, patches: Iterable[str]) -> "ServeConfig":
        return self.with_env(self.env.without(patches))

    def stock(self) -> "ServeConfig":
        return self.with_env(self.env.stock())

    def environ(self) -> dict[str, str]:
        """The whole environment of vLLM, and of whatever prepares for it."""
        logged = words_of(each for each in self._flags if each.dest not in _HIDDEN_BY_VLLM)
        hidden = "\n".join(secrets.known_secrets(logged, {}))
        return offline_environment(self.env.variables) | ({envs.SECRETS: hidden} if hidden else {})

    def argv(self) -> list[str]:
        """The command to show, with its secrets masked."""
        return ["vllm", "serve", self.model.name, *secrets.hide_in_words(words_of(self._flags))]

    @contextlib.contextmanager
    def command(self) -> Iterator[list[str]]:
        """The command to run. Anyone can read that, so its secrets are in a private file."""
        options = {each.option for each in self._flags if secrets.holds_secret(each.words())}
        public = [each for each in self._flags if each.option not in options]
        argv = ["vllm", "serve", self.model.name, *words_of(public)]
        if not options:
            yield argv
            return
        # Each key becomes a word, and each item of its list a further word.
        private = (each.words() for each in self._flags if each.option in options)
        lines = {first[2:]: rest or True for first, *rest in private}
        path = _private_file(yaml.safe_dump(lines, sort_keys=False))
        try:
            yield [*argv, "--config", str(path)]
        finally:
            with contextlib.suppress(OSError):
                path.unlink()

    @property
    def _flags(self) -> list[Flag]:
        """The port comes first, so that the command is the same however it was given."""
        flags = (each for each in self.args.flags if each.dest != "model")
        return sorted(flags, key=lambda each: each.dest != "port")


def resolve(asked: ServeArgs, gpus: Sequence[Gpu] = ()) -> ServeConfig:
    """Refuses what is sure to fail. The defaults fit `gpus`, or B200s if those are too few."""
    if asked.uds or asked.grpc:
        option = "--uds" if asked.uds else "--grpc"
        raise GlmpatchError(f"{option} is not supported: the launcher serves HTTP on PORT")
    patches = tuple(patch.name for patch in selected(PATCHES, asked.env))
    model = find_model(asked.model, asked.revision)
    args, notes = fit_defaults(asked, model, gpus, patches)
    model_config = model.config_under(args)
    if args.is_checked:
        _check_limits(args, model_config)
    config = ServeConfig(
        asked=asked,
        gpus=tuple(gpus),
        model=model,
        args=args,
        patches=patches,
        unsupported=unsupported_reasons(args, model_config, patches, gpus),
        notes=(*asked.notes, *notes),
        ranks=args.ranks,
        deadline_s=_deadline_s(args.env),
    )
    _check_strictness(config)
    return config


def _private_file(text: str) -> Path:
    """A full or missing temporary folder must stop no server, and vLLM needs /dev/shm anyway."""
    name = f"glmpatch-keys-{uuid.uuid4().hex}.yaml"
    try:
        write_atomically(path := Path(os.environ.get("TMPDIR") or "/tmp", name), text, private=True)
    except GlmpatchError:
        write_atomically(path := Path("/dev/shm", name), text, private=True)
    return path


def _check_limits(args: ServeArgs, model_config: Mapping[str, Any]) -> None:
    """vLLM would refuse these too, but only after the kernels have been tuned."""
    if (share := args.gpu_memory_utilization) is not None and not 0 < share <= 1:
        raise GlmpatchError(
            f"--gpu-memory-utilization takes a share, such as 0.92, not '{share:g}'"
        )

    context, native = args.max_model_len or 0, native_context(model_config)
    allowed = args.env.variables.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "").strip().lower()
    if native and context > native and allowed not in ("1", "true"):
        raise GlmpatchError(
            f"--max-model-len {context} is more than the checkpoint's context of {native}"
        )

    if batched := args.max_num_batched_tokens:
        if (seqs := args.max_num_seqs or 0) > batched:
            raise GlmpatchError(
                f"--max-num-seqs {seqs} is more than --max-num-batched-tokens {batched}"
            )
        if context > batched and not args.enable_chunked_prefill:
            raise GlmpatchError(
                f"without chunked prefill, --max-model-len {context} cannot be more than "
                f"--max-num-batched-tokens {batched}"
            )

    method = quantisation_method(model_config)
    if args.quantization == "modelopt_fp4" and method and "modelopt" not in method:
        raise GlmpatchError(f"--quantization modelopt_fp4 cannot load a checkpoint in {method}")


def _check_strictness(config: ServeConfig) -> None:
    env = config.env
    check_names(envs.REQUIRE, env.require, PATCHES)
    if env.fallback and env.require:
        raise GlmpatchError(f"{envs.REQUIRE} forbids what {envs.FALLBACK} allows. Set only one.")
    if env.fallback and config.cluster:
        raise GlmpatchError(
            f"{envs.FALLBACK} works on one node only: several could not agree on when to fall back"
        )
    off = "it is switched off" + (", by the shell or by --settings" if config.args.settings else "")
    for name in env.require:
        if cause := config.unsupported.get(name) if name in config.patches else off:
            raise GlmpatchError(f"{envs.REQUIRE} names {name}, which will not run: {cause}")


def _deadline_s(env: Env) -> float:
    text = offline_environment(env.variables)[READY_TIMEOUT]
    if not re.fullmatch("[1-9][0-9]{0,8}", text.strip()):
        raise GlmpatchError(f"{READY_TIMEOUT} must be a whole number of seconds, not {text!r}")
    return _DEADLINE_MARGIN * int(text)
