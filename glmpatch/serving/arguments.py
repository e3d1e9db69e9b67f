"""Builds the `vllm serve` command from the defaults, the environment and the user's arguments."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from glmpatch.errors import GlmpatchError
from glmpatch.host.gpus import Gpu
from glmpatch.ops.setup import Setup
from glmpatch.serving.defaults import Defaults
from glmpatch.serving.flags import (
    Flag,
    attention_backend,
    check_values,
    flag,
    flags_of,
    has,
    integer,
    moe_backend,
    parse_flags,
    read_config,
    value_of,
)
from glmpatch.serving.limits import check_limits
from glmpatch.serving.model import Model, find_model
from glmpatch.serving.mtp_head import with_unquantised_head
from glmpatch.serving.ranks import local_ranks
from glmpatch.serving.speculation import (
    SPECULATION_OPTIONS,
    SPECULATIVE,
    asks_for_drafts,
    counts_drafts,
)

if TYPE_CHECKING:
    from glmpatch.serving.settings_file import SettingsFile

# Options that the launcher reads and then writes anew, or leaves out.
_REWRITTEN = {"--config", "--settings", "--model", "--port", *SPECULATION_OPTIONS}


@dataclass(frozen=True)
class ServeCommand:
    """The parsed command. `notes` say where it departs from the defaults unasked, and why."""

    model: Model
    flags: tuple[Flag, ...]
    notes: tuple[str, ...] = ()
    drafts_are_given: bool = True  # their number, by the user

    @classmethod
    def from_words(cls, model_folder: Path, vllm_argv: Sequence[str]) -> "ServeCommand":
        """A finished command, to which no default is added."""
        return cls(Model(str(model_folder), Path(model_folder)), tuple(flags_of(vllm_argv)))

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
        return local_ranks(self.flags)

    @property
    def setup(self) -> Setup:
        """What the ops and the tuner need to know."""
        return Setup(
            self.model.config_under(self.flags),
            integer(self.flags, "--tensor-parallel-size", 1),
            value_of(self.flags, "--kv-cache-dtype") or "auto",
            attention_backend(self.flags),
            moe_backend(self.flags),
        )


def build_command(
    words: Sequence[str],
    environment: Mapping[str, str],
    *,
    refuse_unknown: bool = True,
    gpus: Sequence[Gpu] = (),
) -> ServeCommand:
    """Arguments win over `--config`, then `--settings`, then the environment and the defaults.

    The defaults are fitted to `gpus`, or to B200s if those are too few for the command.
    """
    given = _given(parse_flags(words, refuse_unknown=refuse_unknown), refuse_unknown)
    for option in ("--uds", "--grpc"):
        if has(given, option):
            raise GlmpatchError(f"{option} is not supported: the launcher serves HTTP on PORT")
    port = [] if has(given, "--headless") else [flag("--port", _port(given, environment))]
    model = find_model(
        value_of(given, "--model") or environment.get("MODEL_PATH"), value_of(given, "--revision")
    )
    if refuse_unknown:
        check_values([each for each in given if each.option not in _REWRITTEN])

    defaults = Defaults(given, model, gpus)
    drafts = [flag(SPECULATIVE, json.dumps(defaults.drafts))] if defaults.drafts else []
    kept = [each for each in (*defaults.flags, *given) if each.option not in _REWRITTEN]
    flags, cure = with_unquantised_head([*port, *drafts, *kept], model)
    if refuse_unknown:
        check_limits(flags, model, environment)
    return ServeCommand(model, tuple(flags), (*defaults.notes, *cure), counts_drafts(given))


def preview_command(
    model: str | Path, words: Sequence[str], gpus: Sequence[Gpu] = ()
) -> ServeCommand:
    """The command that the launcher would build, for checks in which the port plays no part."""
    return build_command(words, {**os.environ, "MODEL_PATH": str(model), "PORT": "8000"}, gpus=gpus)


def stored_variables(words: Sequence[str]) -> dict[str, str]:
    """The GLMPATCH variables of a `--settings` file, which decide how the rest is read."""
    stored = _stored_settings(parse_flags(words, refuse_unknown=False))
    return stored.environment if stored else {}


def parse_port(text: str) -> int:
    if not re.fullmatch("[0-9]{1,5}", text.strip()) or not 1 <= int(text) <= 65535:
        raise GlmpatchError(f"PORT must be a number from 1 to 65535, not {text!r}")
    return int(text)


def _given(typed: list[Flag], refuse_unknown: bool) -> list[Flag]:
    given = typed
    if config := value_of(typed, "--config"):
        given = _override(read_config(Path(config), refuse_unknown=refuse_unknown), given)
    if has(given, "--settings") and not has(typed, "--settings"):
        raise GlmpatchError(f"--settings must be an argument. It cannot be in {config}.")
    if stored := _stored_settings(typed):
        given = _override(parse_flags(stored.arguments, refuse_unknown=refuse_unknown), given)
    return given


def _stored_settings(typed: Sequence[Flag]) -> "SettingsFile | None":
    if (path := value_of(typed, "--settings")) is None:
        return None
    from glmpatch.serving.settings_file import SettingsFile  # pydantic is slow to import

    return SettingsFile.load(Path(path))


def _override(weaker: Sequence[Flag], given: Sequence[Flag]) -> list[Flag]:
    """As in vLLM, dotted keys and middleware add up. So does all that is said of speculation."""
    asks = asks_for_drafts(given)
    kept = [
        each
        for each in weaker
        if "." in each.name
        or each.option in (SPECULATIVE, "--middleware")
        or not (has(given, each.option) or (asks and each.option == "--enable-mtp"))
    ]
    return [*kept, *given]


def _port(given: Sequence[Flag], environment: Mapping[str, str]) -> str:
    port = value_of(given, "--port") or environment.get("PORT", "").strip()
    if not port:
        raise GlmpatchError("PORT is not set. Give the port to serve on, such as PORT=8000.")
    return str(parse_port(port))
