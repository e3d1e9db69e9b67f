"""The server that a script works on: one that it launches, or one that already runs."""

import argparse
import atexit
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NoReturn
from urllib.parse import urlsplit

from glmpatch.checkpoint.synth import is_synthetic
from glmpatch.envs import DISABLE, PATCHING, REQUIRE, Env
from glmpatch.errors import GlmpatchError
from glmpatch.evaluation.client import Client
from glmpatch.host.exits import exit_code_of
from glmpatch.host.files import make_writable, write_atomically, write_json
from glmpatch.host.secrets import hide, hide_in_json, hide_in_words, known_secrets
from glmpatch.patches import PATCHES
from glmpatch.patching.receipt_reports import Receipt
from glmpatch.serving.arguments import ServeArgs, parse_port
from glmpatch.serving.at_work import AtWork, at_work
from glmpatch.serving.config import resolve
from glmpatch.serving.doctor import check_config
from glmpatch.serving.doctor.machine import node_gpus
from glmpatch.serving.flags import words_of
from glmpatch.serving.process import ServerStartError, running_server
from glmpatch.serving.registry import Node, running_nodes
from glmpatch.serving.settings_file import SettingsFile
from glmpatch.serving.supervisor import exit_on_signals

STOCK = {PATCHING: "off"}
SCALES_PATCH = "gate_up_scales"
STOCK_WITH_SCALES = {
    PATCHING: "on",
    DISABLE: ",".join(patch.name for patch in PATCHES if patch.name != SCALES_PATCH),
    REQUIRE: "",
}
"""Stock vLLM, but for reading unequal scales of gate and up rightly."""
RECEIPTS_SUFFIX = ".receipts.json"


@dataclass(frozen=True)
class Server:
    client: Client
    label: str

    def node(self) -> Node | None:
        """The launcher on this machine that runs the server, if one does."""
        port = urlsplit(self.client.url).port
        nodes = running_nodes() if port and self.client.is_local else ()
        return next((node for node in nodes if node.port == port), None)

    def receipts(self) -> list[Receipt] | None:
        return node.receipts() if (node := self.node()) else None

    def at_work(self) -> AtWork | None:
        """Which patches change something, if there are receipts to ask."""
        receipts = self.receipts()
        return None if receipts is None else at_work(receipts)

    @property
    def synthetic(self) -> bool:
        root = self.client.card.get("root")
        return isinstance(root, str) and os.path.isdir(root) and is_synthetic(root)


@dataclass(frozen=True)
class Target:
    """Exactly one of `model` and `url` is set. Logs and results go to `out`."""

    out: Path
    model: str | None = None
    url: str | None = None
    port: int | None = None
    api_key: str | None = field(default=None, repr=False)
    served_name: str | None = None
    vllm_args: Sequence[str] = ()

    @cached_property
    def args(self) -> ServeArgs:
        return _parsed(self.vllm_args)

    @cached_property
    def secrets(self) -> list[str | None]:
        """All that its servers are given, and so may repeat. A sweep's values hold none."""
        return [self.api_key, *known_secrets([*words_of(self.args.user_flags), *self.vllm_args])]

    def label(self, env: Mapping[str, str] | None = None, args: Sequence[str] = ()) -> str:
        env = env or {}
        if env.get(DISABLE) == STOCK_WITH_SCALES[DISABLE]:
            words = ["stock vLLM with", SCALES_PATCH]
        elif Env.read().updated(env).patching:
            ours = (
                f"{n}={value}" for n, value in env.items() if n.startswith("GLMPATCH_") and value
            )
            words = ["glmpatch", *ours]
        else:
            words = ["stock vLLM"]
        return self.url or " ".join(hide_in_words([*words, *args]))

    @contextmanager
    def serve(
        self, name: str, env: Mapping[str, str] | None = None, args: Sequence[str] = ()
    ) -> Iterator[Server]:
        """Launch a server that logs to `name`.log, or hand over the one that already runs.

        A launched server's receipts are kept beside its log. It never falls back.
        """
        label, log = self.label(env, args), self.out / f"{name}.log"
        args = [*self.vllm_args, *args]
        if is_dry_run():
            self._end_dry_run(args)
        if self.url:
            yield Server(Client(self.url, self.api_key, self.served_name), label)
            return
        assert self.model
        print(f"Starting {label}; its log is {log}", flush=True)
        if env and self.args.settings:  # The user's file would win over variables.
            SettingsFile(environment=dict(env)).save(last := self.out / f"{name}.variables.json")
            args += ["--settings", str(last)]
        launch = running_server(self.model, port=self.port, args=args, env=env, log_path=log)
        with ExitStack() as stack:
            # vLLM logs its arguments, and may log prompts.
            write_atomically(log, "", private=True)
            stack.callback(_scrub, log, self.secrets)
            try:
                url = stack.enter_context(launch).url
            except GlmpatchError as error:  # It quotes the log.
                raise ServerStartError(hide(str(error), self.secrets)) from None
            server = Server(Client(url, self.api_key), label)
            try:
                yield server
            finally:
                receipts = hide_in_json(server.receipts())
                write_json(self.out / f"{name}{RECEIPTS_SUFFIX}", {"receipts": receipts})

    def _end_dry_run(self, args: Sequence[str]) -> NoReturn:
        """The script has checked all its input by now. This checks what the launcher would."""
        if self.model is None:
            print(f"This would use the server at {self.url}")
            sys.exit(0)
        assume = Env.read().assume
        gpus = node_gpus(assume) if assume else []
        words = [f"--port={self.port or 8000}", *args]
        config = resolve(ServeArgs.parse(words, model=self.model), gpus)
        if assume:
            check_config(config, assumed=True)
        print(json.dumps(config.argv()))
        sys.exit(0)


def _scrub(log: Path, known: Sequence[str | None]) -> None:
    with suppress(OSError, GlmpatchError):  # It is private, and a result matters more.
        text = log.read_text(errors="replace")
        write_atomically(log, hide(text, known), private=True)


def add_arguments(parser: argparse.ArgumentParser, *, running: bool = True) -> None:
    """`running` offers the options for a server that already runs."""
    group = parser.add_argument_group("server", "Arguments after -- go to every launched server.")
    group.add_argument("--model", help="checkpoint folder or hub id to serve (default: MODEL_PATH)")
    group.add_argument("--port", help="default: PORT, or else a free port")
    group.add_argument("--api-key", help="default, on this machine: OPENAI_API_KEY or VLLM_API_KEY")
    group.add_argument("--out", type=Path, metavar="DIR", help="default: a new folder in runs/")
    parser.set_defaults(no_server=False, url=None, served_model_name=None)
    if running:
        group.add_argument("--no-server", action="store_true", help="use the server on --port")
        group.add_argument("--url", help="use this OpenAI-compatible server")
        group.add_argument("--served-model-name", help="which of that server's models to use")


def from_arguments(args: argparse.Namespace, job: str) -> Target:
    url, model = args.url, None
    port_text = args.port or (None if url else os.environ.get("PORT"))
    port = parse_port(port_text) if port_text else None
    if url or args.no_server:
        if not url and port is None:
            raise GlmpatchError("--no-server needs --port N, or use --url.")
        if args.model:
            raise GlmpatchError(
                "--model names a checkpoint to launch. To choose one of a running server's "
                "models, use --served-model-name."
            )
        if args.vllm_args:
            raise GlmpatchError("Arguments after -- cannot change a server that already runs.")
        url = Client(url or f"http://127.0.0.1:{port}").url
    elif not (model := args.model or os.environ.get("MODEL_PATH")):
        raise GlmpatchError("Name the checkpoint to serve, with --model or MODEL_PATH.")
    key = _key_for(url, args.api_key) if url else key_of_launches(args.vllm_args, args.api_key)
    return Target(
        _out(args.out, job), model, url, port, key, args.served_model_name, args.vllm_args
    )


def key_of_launches(vllm_args: Sequence[str], given: str | None = None) -> str | None:
    """A key after -- locks the servers that we launch, so it must be ours as well."""
    return next(iter(_parsed(vllm_args).api_key), given or os.environ.get("VLLM_API_KEY"))


def _key_for(url: str, given: str | None) -> str | None:
    """A variable's key goes only to the server that it was set for."""
    openai, vllm, named = map(os.environ.get, ("OPENAI_API_KEY", "VLLM_API_KEY", "OPENAI_BASE_URL"))
    is_local = Client(url).is_local
    takes_openai = _origin(named) == _origin(url) if named else is_local
    return given or (openai if takes_openai else None) or (vllm if is_local else None)


def _origin(url: str) -> tuple[str, str]:
    return urlsplit(url.strip().lower())[:2]


def _parsed(vllm_args: Sequence[str]) -> ServeArgs:
    return ServeArgs.parse(vllm_args, Env.read().updated({"PORT": ""}), check=False)


def is_dry_run() -> bool:
    return Env.read().dry_run


def _out(asked: Path | None, job: str) -> Path:
    if not is_dry_run():
        return make_writable(asked or Path("runs", f"{job}-{time.strftime('%Y%m%d-%H%M%S')}"))
    if asked:
        make_writable(asked)
    scratch = tempfile.mkdtemp()  # The results of an earlier run must stay as they are.
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    return Path(scratch)


def run_script(
    parser: argparse.ArgumentParser,
    run: Callable[[argparse.Namespace], int],
    argv: Sequence[str] | None,
) -> int:
    """Parse and run, with the words after -- as `vllm_args`."""
    words = list(sys.argv[1:] if argv is None else argv)
    split = words.index("--") if "--" in words else len(words)
    known = argparse.Namespace(vllm_args=words[split + 1 :])
    args, unknown = parser.parse_known_args(words[:split], known)
    if unknown:  # Only their names, since a value may be a key.
        names = " ".join(word.partition("=")[0] for word in unknown if word.startswith("--"))
        parser.error(
            f"unrecognized arguments: {names or 'a value with no option'}. "
            "Those for vLLM go after --."
        )
    exit_on_signals()
    return exit_code_of(lambda: run(args))
