"""Runs trials in a child process, and turns its crashes and hangs into exceptions."""

import contextlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from glmpatch.errors import GlmpatchError
from glmpatch.plan import Shape

_EXIT_S = 5.0


class TrialError(Exception):
    """One call failed. `fatal` says that it cost the process."""

    def __init__(self, reason: str, *, fatal: bool = False) -> None:
        super().__init__(reason)
        self.fatal = fatal


class UnfinishedError(GlmpatchError):
    """Tuning cannot go on, through no fault of a kernel. A later run resumes it."""


class Supervisor:
    """Starts the child on first use, and again after each crash or hang."""

    def __init__(
        self,
        opener: str,
        shape: Shape,
        cache_format: str,
        ops: Sequence[str],
        *,
        output: Path,
        deadline: float,
        backends: Mapping[str, str] | None = None,
    ) -> None:
        """`opener` is "module:function". Nothing runs past `deadline`, a `time.monotonic()`."""
        self.deadline = deadline
        self._output = output
        self._opening = {
            "opener": opener,
            "shape": asdict(shape),
            "cache_format": cache_format,
            "ops": list(ops),
            "options": {"backends": dict(backends)} if backends else {},
        }
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._opened: list[str] = []

    def start(self) -> list[str]:
        """Returns the ops that have a trial."""
        if self._child is None:
            self._child = self._spawn()
            try:
                self._opened = self._exchange(self._opening, timeout_s=float("inf"))
            except TrialError as error:
                raise UnfinishedError(
                    f"The trials did not start: their process {error}\n"
                    f"Its output, in {self._output}, ends:\n{self._output_tail()}"
                ) from error
        return self._opened

    def call(self, op: str, method: str, *arguments: object, timeout_s: float) -> Any:
        self.start()
        return self._exchange({"op": op, "method": method, "arguments": arguments}, timeout_s)

    def stop(self, grace_s: float = 0.0) -> None:
        """Ends the child and everything that it started, such as compilers."""
        if self._child is None:
            return
        (process, connection), self._child = self._child, None
        connection.close()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(grace_s)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in the driver
            process.wait(_EXIT_S)

    def _spawn(self) -> tuple[subprocess.Popen[bytes], Connection]:
        ours, theirs = multiprocessing.Pipe()
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "PYTHONFAULTHANDLER": "1",
            "PYTHONUNBUFFERED": "1",
            # No earlier plan may reach the layers that stand for stock.
            "GLMPATCH_PLAN": f"{self._output}.no-plan",
        }
        with theirs, self._output.open("ab") as output:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "glmpatch.tuning.child", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        return process, ours

    def _exchange(self, request: dict[str, Any], timeout_s: float) -> Any:
        assert self._child is not None
        process, connection = self._child
        hung_at = time.monotonic() + timeout_s
        try:
            connection.send_bytes(json.dumps(request).encode())
            while time.monotonic() < self.deadline:
                if connection.poll(0.1):
                    break
                if process.poll() is not None:  # its own children may hold the pipe open
                    raise EOFError
                if time.monotonic() > hung_at:
                    self.stop()
                    raise TrialError(f"hung for {timeout_s:g} s", fatal=True)
            else:
                self.stop()
                raise UnfinishedError("Tuning reached its time limit.")
            reply = json.loads(connection.recv_bytes())
        except (EOFError, OSError):
            self.stop(_EXIT_S)
            code = process.returncode or 0
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise TrialError(f"crashed ({cause})", fatal=True) from None
        if "failure" in reply:
            if reply["fatal"]:
                self.stop()
            raise TrialError(reply["failure"], fatal=reply["fatal"])
        return reply["value"]

    def _output_tail(self) -> str:
        return "\n".join(self._output.read_text(errors="replace").splitlines()[-25:])
