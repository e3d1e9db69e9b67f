"""Starts a server through the launcher, for as long as a `with` block lasts."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from glmpatch.envs import FALLBACK, PATCHING, REQUIRE
from glmpatch.errors import GlmpatchError
from glmpatch.host import secrets
from glmpatch.host.ports import LOOPBACK, free_port
from glmpatch.host.process_group import process_group
from glmpatch.patching.activation import submission_folder
from glmpatch.patching.receipt_reports import Receipt
from glmpatch.serving.registry import Dropped, Node, node_named, running_nodes

# Longer than the launcher waits for vLLM, so that it can clean up itself.
_STOP_GRACE_S = 60.0
_POLL_S = 0.05
_TAIL_LINES = 30
_ERROR_LINE = re.compile(r"\b\w*(Error|Exception): ")


class ServerStartError(GlmpatchError):
    """The server ended, or ran out of time, before it was ready."""


@dataclass(frozen=True)
class RunningServer:
    port: int
    log_path: Path
    _launcher: subprocess.Popen[bytes]
    _node: Node

    @property
    def url(self) -> str:
        """With no path: the OpenAI API is under /v1."""
        return f"http://{LOOPBACK}:{self.port}"

    def receipts(self) -> list[Receipt]:
        """Each process's, at most a second old."""
        return (node_named(self._node.name) or self._node).receipts()

    @property
    def phases(self) -> dict[str, float]:
        """The seconds that each phase of the start took, in their order."""
        return self._node.phases

    @property
    def dropped(self) -> list[Dropped]:
        return self._node.dropped()

    def exit_code(self) -> int | None:
        """None while the server runs."""
        return self._launcher.poll()


@contextlib.contextmanager
def running_server(
    model: str,
    *,
    port: int | None = None,
    args: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    log_path: Path | None = None,
    timeout_s: float = 3600.0,
    cancel: threading.Event | None = None,
) -> Iterator[RunningServer]:
    """Yield a server on loopback that is healthy and has passed the check of its receipts.

    `env` adds to this process's environment. Its output goes to `log_path`, whose end is quoted
    if the start fails. Another thread can give up the start by setting `cancel`.
    No process is left behind.
    """
    port = port or free_port()
    argv = launcher_command(["--host", LOOPBACK, *args])
    # A server that is measured must be the one that was asked for, and a baseline has no patch.
    rules = {FALLBACK: "0"} | ({REQUIRE: ""} if (env or {}).get(PATCHING) == "off" else {})
    environment = launcher_environment(model, port) | rules | dict(env or {})
    temporary = environment.get("TMPDIR") or "/tmp"
    with contextlib.ExitStack() as stack:
        if log_path is None:
            log_path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "server.log")
        log_path.parent.mkdir(parents=True, exist_ok=True)
        log = stack.enter_context(log_path.open("wb"))
        launcher = stack.enter_context(
            process_group(argv, environment, grace_s=_STOP_GRACE_S, output=log)
        )
        cancel = cancel or threading.Event()
        try:
            node = _wait_until_ready(launcher, temporary, log_path, timeout_s, cancel)
        except ServerStartError as error:
            known = secrets.known_secrets(args, environment)
            raise ServerStartError(secrets.hide(str(error), known)) from None
        yield RunningServer(node.port or port, log_path, launcher, node)


def launcher_command(args: Sequence[str]) -> list[str]:
    return ["bash", os.path.join(submission_folder(), "launch_server.sh"), *args]


def launcher_environment(model: str, port: int) -> dict[str, str]:
    """This environment, set so that launch_server.sh serves `model` with this Python."""
    environment = os.environ | {"PORT": str(port), "MODEL_PATH": str(model), "DRY_RUN": "0"}
    ours = os.path.dirname(sys.executable)
    for program in ("python3", "vllm"):
        if shutil.which(program, path=ours) not in (None, shutil.which(program)):
            environment["PATH"] = os.pathsep.join([ours, os.environ.get("PATH", os.defpath)])
    return environment | {"PYTHONUNBUFFERED": "1"}


def _wait_until_ready(
    launcher: subprocess.Popen[bytes],
    temporary: str,
    log_path: Path,
    timeout_s: float,
    cancel: threading.Event,
) -> Node:
    deadline = time.monotonic() + timeout_s
    while launcher.poll() is None and time.monotonic() < deadline:
        for node in running_nodes(temporary):
            with contextlib.suppress(ProcessLookupError):
                if node.is_ready() and os.getpgid(node.pid) == os.getpgid(launcher.pid):
                    return node
        if cancel.wait(_POLL_S):
            raise ServerStartError("the start was cancelled")
    code = launcher.poll()
    what = f"was not ready in {timeout_s:g} s" if code is None else f"ended with exit code {code}"
    raise ServerStartError(f"the server {what}. From its log:\n{_excerpt(log_path)}")


def _excerpt(log_path: Path) -> str:
    """The end of the log, after its first errors: vLLM prints the cause long before it exits."""
    lines = log_path.read_text(errors="replace").splitlines()
    errors = [line for line in lines[:-_TAIL_LINES] if _ERROR_LINE.search(line)]
    shown = [*errors[:10], "..."] if errors else []
    return "\n".join(line[:500] for line in (*shown, *lines[-_TAIL_LINES:]))
