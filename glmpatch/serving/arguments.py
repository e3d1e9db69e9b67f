"""Builds the `vllm serve` command from the defaults, the environment and the user's arguments."""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from glmpatch.checkpoint.generated import LOAD_FORMAT
from glmpatch.errors import GlmpatchError
from glmpatch.patching.activation import submission_folder
from glmpatch.serving.flags import (
    Flag,
    check_values,
    flag,
    has,
    integer,
    only_value,
    parse_flags,
    read_config,
    value_of,
)
from glmpatch.serving.model import Model, find_model

_SPECULATIVE = "--speculative-config"
_SPECULATIVE_KEYS = {
    "--spec-method": "method",
    "--spec-model": "model",
    "--spec-tokens": "num_speculative_tokens",
}
# Options that the launcher reads and then writes anew.
_REWRITTEN = {"--config", "--model", "--port", "--enable-mtp", _SPECULATIVE, *_SPECULATIVE_KEYS}


@dataclass(frozen=True)
class ServeCommand:
    model: Model
    flags: tuple[Flag, ...]

    @property
    def argv(self) -> list[str]:
        words = (word for each in self.flags for word in each.words())
        return ["vllm", "serve", self.model.name, *words]

    @property
    def address(self) -> tuple[str, int] | None:
        """Host and port, or None on a headless node."""
        if has(self.flags, "--headless"):
            return None
        return value_of(self.flags, "--host") or "0.0.0.0", integer(self.flags, "--port", 0)

    @property
    def cluster(self) -> str | None:
        """What the nodes of one server have in common, or None with one node."""
        if integer(self.flags, "--nnodes", 1) == 1:
            return None
        address = value_of(self.flags, "--master-addr") or "127.0.0.1"
        return f"{address}:{integer(self.flags, '--master-port', 29501)}"

    @property
    def ranks(self) -> list[int]:
        """The rank of each worker on this node. Each needs a GPU."""
        replica = 1
        for kind in ("tensor", "pipeline", "prefill-context"):
            replica *= integer(self.flags, f"--{kind}-parallel-size", 1)
        replicas = integer(self.flags, "--data-parallel-size", 1)
        nodes = integer(self.flags, "--nnodes", 1)
        node = integer(self.flags, "--node-rank", 0, least=0)
        if nodes == 1:
            replicas = integer(self.flags, "--data-parallel-size-local", replicas)
        count, left_over = divmod(replica * replicas, nodes)
        if left_over:
            raise GlmpatchError(f"--nnodes {nodes} does not divide {replica * replicas} ranks")
        if node >= nodes:
            raise GlmpatchError(f"--node-rank {node} must be less than --nnodes {nodes}")
        return [(node * count + worker) % replica for worker in range(count)]


def build_command(
    words: Sequence[str], environment: Mapping[str, str], *, refuse_unknown: bool = True
) -> ServeCommand:
    """Arguments win over a `--config` file, which wins over the environment and the defaults."""
    given = parse_flags(words, refuse_unknown=refuse_unknown)
    if config := value_of(given, "--config"):
        given = _override(read_config(Path(config), refuse_unknown=refuse_unknown), given)
    for option in ("--uds", "--grpc"):
        if has(given, option):
            raise GlmpatchError(f"{option} is not supported: the launcher serves HTTP on PORT")

    derived = [] if has(given, "--headless") else [flag("--port", _port(given, environment))]
    model = find_model(
        value_of(given, "--model") or environment.get("MODEL_PATH"), value_of(given, "--revision")
    )
    defaults = read_config(Path(submission_folder(), "serve.yaml"))
    if speculation := _speculation(defaults, given, model):
        derived.append(flag(_SPECULATIVE, json.dumps(speculation)))
    if model.revision:
        defaults.append(flag("--revision", model.revision))
    if model.is_generated():
        defaults.append(flag("--load-format", LOAD_FORMAT))
    kept = [each for each in _override(defaults, given) if each.option not in _REWRITTEN]
    if refuse_unknown:
        check_values(kept)
        _check_memory_share(kept)
    return ServeCommand(model, (*derived, *kept))


def preview_command(model: str | Path, words: Sequence[str]) -> ServeCommand:
    """The command that the launcher would build, for checks in which the port plays no part."""
    return build_command(words, {"MODEL_PATH": str(model), "PORT": "8000"})


def parse_port(text: str) -> int:
    if not re.fullmatch("[0-9]{1,5}", text.strip()) or not 1 <= int(text) <= 65535:
        raise GlmpatchError(f"PORT must be a number from 1 to 65535, not {text!r}")
    return int(text)


def _check_memory_share(flags: Sequence[Flag]) -> None:
    text = value_of(flags, "--gpu-memory-utilization")
    with contextlib.suppress(ValueError):
        if text is None or 0 < float(text) <= 1:
            return
    raise GlmpatchError(f"--gpu-memory-utilization takes a share, such as 0.92, not {text!r}")


def _override(defaults: Sequence[Flag], given: Sequence[Flag]) -> list[Flag]:
    # Speculative settings merge key by key instead.
    kept = [each for each in defaults if each.option == _SPECULATIVE or not has(given, each.option)]
    return [*kept, *given]


def _port(given: Sequence[Flag], environment: Mapping[str, str]) -> str:
    port = value_of(given, "--port") or environment.get("PORT", "").strip()
    if not port:
        raise GlmpatchError("PORT is not set. Give the port to serve on, such as PORT=8000.")
    return str(parse_port(port))


def _speculation(
    defaults: Sequence[Flag], given: Sequence[Flag], model: Model
) -> dict[str, Any] | None:
    """The user's speculative settings over our MTP defaults; None for no speculation."""
    settings = _speculative_settings(given)
    switches = [each for each in given if each.option == "--enable-mtp"]
    if any(each.values for each in switches):
        raise GlmpatchError("--enable-mtp takes no value. Set the drafts with --spec-tokens.")
    switched_off = switches and switches[-1].name != "--enable-mtp"
    if switched_off or settings is None:
        return None
    if (drafts := settings.get("num_speculative_tokens")) is not None:
        if not re.fullmatch("[0-9]{1,9}", str(drafts)):
            raise GlmpatchError(f"the number of drafts must be a whole number, not {drafts!r}")
        if int(drafts) == 0:
            return None
        settings["num_speculative_tokens"] = int(drafts)
    if "model" in settings or not str(settings.get("method", "mtp")).endswith("mtp"):
        return settings
    asked = bool(switches) or "method" in settings or "num_speculative_tokens" in settings
    if model.has_mtp():
        base = _speculative_settings(defaults) or {}
        return {"method": "mtp"} | base | settings if base or asked else None
    if asked:
        raise GlmpatchError(f"MTP was asked for, but {model.name} has no MTP layer")
    return None


def _speculative_settings(flags: Sequence[Flag]) -> dict[str, Any] | None:
    """Merges every way to spell them. None if they were set to null."""
    settings: dict[str, Any] | None = {}
    for each in flags:
        if each.option in _SPECULATIVE_KEYS:
            keys = [_SPECULATIVE_KEYS[each.option]]
        elif each.option == _SPECULATIVE:
            keys = each.name.split(".")[1:]
        else:
            continue
        value: Any = only_value(each)
        if each.name.endswith("+"):
            value = value.split(",")
        else:
            with contextlib.suppress(ValueError):
                value = json.loads(value)
        for key in reversed(keys):
            value = {key.rstrip("+"): value}
        if value in (None, "None", ""):
            settings = None
        elif isinstance(value, dict):
            settings = _merged(settings or {}, {k.replace("-", "_"): v for k, v in value.items()})
        else:
            raise GlmpatchError(f"{_SPECULATIVE} must be a JSON object, not {only_value(each)!r}")
    return settings


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return new
