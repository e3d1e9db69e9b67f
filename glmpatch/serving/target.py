"""The server that a script works on: one that it launches, or one that already runs."""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from glmpatch import flags
from glmpatch.checkpoint.synth import is_synthetic
from glmpatch.cli import exit_code_of
from glmpatch.errors import GlmpatchError
from glmpatch.patching.settings import patching_is_on, switch
from glmpatch.serving.arguments import build_command
from glmpatch.serving.client import Client
from glmpatch.serving.files import make_writable
from glmpatch.serving.process import running_server
from glmpatch.serving.supervisor import exit_on_signals

STOCK = {"GLMPATCH": "off"}


@dataclass(frozen=True)
class Server:
    client: Client
    label: str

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
    api_key: str | None = None
    served_name: str | None = None
    vllm_args: Sequence[str] = ()

    def with_defaults(self, args: Sequence[str]) -> "Target":
        """Add those vLLM arguments that the user has not set."""
        given = flags.parse_flags(self.vllm_args, refuse_unknown=False)
        if config := flags.value_of(given, "--config"):
            given += flags.read_config(Path(config), refuse_unknown=False)
        added = [each for each in flags.parse_flags(args) if not flags.has(given, each.option)]
        return replace(self, vllm_args=[*(w for f in added for w in f.words()), *self.vllm_args])

    def label(self, env: Mapping[str, str] | None = None, args: Sequence[str] = ()) -> str:
        stock = env == STOCK or not patching_is_on()
        return self.url or " ".join(["stock vLLM" if stock else "glmpatch", *args])

    @contextmanager
    def serve(
        self, name: str, env: Mapping[str, str] | None = None, args: Sequence[str] = ()
    ) -> Iterator[Server]:
        """Launch a server that logs to `name`.log, or hand over the one that already runs."""
        label, log = self.label(env, args), self.out / f"{name}.log"
        if self.url:
            yield Server(Client(self.url, self.api_key, self.served_name), label)
            return
        assert self.model
        args = [*self.vllm_args, *args]
        if switch("DRY_RUN", default=False):
            # The script has checked all its input by now, and the launcher checks the rest here.
            variables = {"MODEL_PATH": self.model, "PORT": str(self.port or 8000)}
            print(json.dumps(build_command(args, variables).argv))
            sys.exit(0)
        print(f"Starting {label}; its log is {log}", flush=True)
        with running_server(self.model, port=self.port, args=args, env=env, log_path=log) as server:
            yield Server(Client(server.url, self.api_key), label)


def add_arguments(parser: argparse.ArgumentParser, *, running: bool = True) -> None:
    """`running` offers the options for a server that already runs."""
    group = parser.add_argument_group("server", "Arguments after -- go to every launched server.")
    group.add_argument("--model", help="checkpoint folder or hub id to serve (default: MODEL_PATH)")
    group.add_argument("--port", type=_port, help="default: PORT, or else a free port")
    group.add_argument("--api-key", help="default: OPENAI_API_KEY, or VLLM_API_KEY")
    group.add_argument("--out", type=Path, metavar="DIR", help="default: a new folder in runs/")
    parser.set_defaults(no_server=False, url=None, served_model_name=None)
    if running:
        group.add_argument("--no-server", action="store_true", help="use the server on --port")
        group.add_argument("--url", help="use this OpenAI-compatible server")
        group.add_argument("--served-model-name", help="which of that server's models to use")


def from_arguments(args: argparse.Namespace, job: str) -> Target:
    port, url, model = args.port, args.url, None
    if port is None and not url and os.environ.get("PORT"):
        try:
            port = _port(os.environ["PORT"])
        except argparse.ArgumentTypeError as error:
            raise GlmpatchError(f"PORT: {error}") from error
    if url or args.no_server:
        if not url and port is None:
            raise GlmpatchError("--no-server needs --port N, or use --url.")
        if args.vllm_args:
            raise GlmpatchError("Arguments after -- cannot change a server that already runs.")
        url = Client(url or f"http://127.0.0.1:{port}").url
    elif not (model := args.model or os.environ.get("MODEL_PATH")):
        raise GlmpatchError("Name the checkpoint to serve, with --model or MODEL_PATH.")
    variables = ("OPENAI_API_KEY", "VLLM_API_KEY") if url else ("VLLM_API_KEY", "OPENAI_API_KEY")
    key = args.api_key or next(filter(None, map(os.environ.get, variables)), None)
    out = make_writable(args.out or Path("runs", f"{job}-{time.strftime('%Y%m%d-%H%M%S')}"))
    return Target(out, model, url, port, key, args.served_model_name, args.vllm_args)


def run_script(
    parser: argparse.ArgumentParser,
    run: Callable[[argparse.Namespace], int],
    argv: Sequence[str] | None,
) -> int:
    """Parse and run, with the words after -- as `vllm_args`."""
    words = list(sys.argv[1:] if argv is None else argv)
    split = words.index("--") if "--" in words else len(words)
    args = parser.parse_args(words[:split], argparse.Namespace(vllm_args=words[split + 1 :]))
    exit_on_signals()
    return exit_code_of(lambda: run(args))


def _port(text: str) -> int:
    if not (text.strip().isdecimal() and 0 < int(text) < 65536):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port number from 1 to 65535")
    return int(text)
