"""Runs trials in a child process for each rank, and turns crashes and hangs into exceptions."""

import contextlib
import json
import math
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection, wait
from typing import IO, Any, NamedTuple

from glmpatch.envs import PLAN
from glmpatch.errors import GlmpatchError
from glmpatch.host.ports import LOOPBACK, free_port
from glmpatch.host.process_group import process_group

_EXIT_S = 5.0
_NO_PLAN = "/proc/self/no-plan"


class TrialError(Exception):
    """One call failed. `fatal` says that it cost the process."""

    def __init__(self, reason: str, *, fatal: bool = False) -> None:
        super().__init__(reason)
        self.fatal = fatal


class UnfinishedError(GlmpatchError):
    """Tuning cannot go on, through no fault of a kernel. A later run resumes it."""


class _Child(NamedTuple):
    process: subprocess.Popen[bytes]
    connection: Connection


class TrialPool:
    """Starts the children on first use, and again after each crash or hang.

    All ranks get every call. Of their errors or times, the worst counts.
    """

    def __init__(
        self,
        opening: dict[str, Any],
        environment: Mapping[str, str],
        output: IO[bytes],
        *,
        deadline: float,
        hang_s: float,
    ) -> None:
        """`opening` is a child's first message. Nothing runs past `deadline`, a monotonic time."""
        self._opening, self._environment, self._output = opening, environment, output
        self._deadline, self._hang_s = deadline, hang_s
        self._ranks = opening["ranks"]
        self._groups = contextlib.ExitStack()
        self._children: list[_Child] = []
        self._opened: list[str] = []

    def start(self) -> list[str]:
        """Returns the ops that have a trial."""
        if not self._children:
            for variables in _variables_of_ranks(self._ranks):
                self._children.append(self._spawn(variables))
            try:
                opened = self._exchange(self._opening, timeout_s=math.inf)
                self._opened = [op for op in opened[0] if all(op in each for each in opened)]
            except TrialError as error:
                raise UnfinishedError(
                    f"The trials did not start: their process {error}\n"
                    f"Its output ends:\n{self._output_tail()}"
                ) from error
        return self._opened

    def call(self, op: str, method: str, *arguments: object, patience: float = 1) -> Any:
        """It counts as hung after `patience` times `hang_s`."""
        self.start()
        timeout_s = patience * self._hang_s
        values = self._exchange({"op": op, "method": method, "arguments": arguments}, timeout_s)
        if isinstance(values[0], float):
            return max(values, key=lambda value: (math.isnan(value), value))
        return values[0]

    def stop(self, grace_s: float = 0.0) -> None:
        """Ends the children and everything that they started, such as compilers."""
        children, self._children = self._children, []
        for child in children:
            child.connection.close()
        with self._groups:
            _wait_for(children, grace_s)

    def _spawn(self, variables: Mapping[str, str]) -> _Child:
        ours, theirs = multiprocessing.Pipe()
        environment = {
            **self._environment,
            "PYTHONPATH": os.pathsep.join(sys.path),
            "PYTHONFAULTHANDLER": "1",
            "PYTHONUNBUFFERED": "1",
            # No earlier plan may reach the layers that stand for stock.
            PLAN: _NO_PLAN,
            **variables,
        }
        argv = [sys.executable, "-P", "-m", "glmpatch.tuning.child", str(fd := theirs.fileno())]
        with theirs:
            group = process_group(argv, environment, grace_s=0, output=self._output, pass_fds=[fd])
            return _Child(self._groups.enter_context(group), ours)

    def _exchange(self, request: dict[str, Any], timeout_s: float) -> list[Any]:
        """Each rank's value."""
        hung_at, waiting = time.monotonic() + timeout_s, dict(enumerate(self._children))
        for child in self._children:
            with contextlib.suppress(OSError):  # It has crashed, as reading will show.
                child.connection.send_bytes(json.dumps(request).encode())
        values = {}
        while waiting:
            if time.monotonic() >= self._deadline:
                self.stop()
                raise UnfinishedError("Tuning reached its time limit.")
            ready = wait([child.connection for child in waiting.values()], 0.1)
            for rank, child in list(waiting.items()):
                # Its own children may hold the pipe open.
                if child.connection in ready or child.process.poll() is not None:
                    values[rank] = self._value(rank, waiting.pop(rank))
            if waiting and time.monotonic() > hung_at:
                self.stop()
                raise TrialError(f"hung for {timeout_s:g} s{self._where(*waiting)}", fatal=True)
        return [values[rank] for rank in sorted(values)]

    def _value(self, rank: int, child: _Child) -> Any:
        try:
            if not child.connection.poll():
                raise EOFError
            reply = json.loads(child.connection.recv_bytes())
        except (EOFError, OSError):
            _wait_for([child], _EXIT_S)
            self.stop()
            code = child.process.returncode or 0
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise TrialError(f"crashed ({cause}){self._where(rank)}", fatal=True) from None
        if "failure" not in reply:
            return reply["value"]
        # Other ranks may be waiting for this one.
        if fatal := reply["fatal"] or self._ranks > 1:
            self.stop()
        first, newline, rest = reply["failure"].partition("\n")
        raise TrialError(f"{first}{self._where(rank)}{newline}{rest}", fatal=fatal)

    def _where(self, *ranks: int) -> str:
        return f" on rank {', '.join(map(str, ranks))}" if self._ranks > 1 else ""

    def _output_tail(self) -> str:
        self._output.seek(0)  # Reading leaves it at the end again, for the next children.
        return "\n".join(self._output.read().decode(errors="replace").splitlines()[-25:])


def _variables_of_ranks(ranks: int) -> list[dict[str, str]]:
    """Those of torchrun, by which vLLM's ranks find each other."""
    if ranks == 1:
        return [{}]
    shared = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
    return [shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(ranks)]


def _wait_for(children: Sequence[_Child], seconds: float) -> None:
    until = time.monotonic() + seconds
    for child in children:
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.process.wait(max(0.0, until - time.monotonic()))
