"""A child process whose descendants cannot outlive this process."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import IO

import psutil

# Leads the group, so its id cannot be reused. Its input closes when we die, even by SIGKILL.
_GUARD = 'trap "" TERM; read _; kill -s TERM 0; sleep 5; kill -s KILL 0'
_LEFTOVER_GRACE_S = 1.0
# A killed worker is gone only when the driver has freed its GPU memory.
_KILL_WAIT_S = 30.0


@contextlib.contextmanager
def process_group(
    argv: Sequence[str],
    env: Mapping[str, str],
    *,
    grace_s: float,
    output: IO[bytes] | int | None = None,
    errors: IO[bytes] | None = None,
    pass_fds: Sequence[int] = (),
) -> Iterator[subprocess.Popen[bytes]]:
    """Run `argv`. On leaving, it gets SIGTERM and `grace_s`; then its whole group is ended.

    Its stderr goes to `output` too, unless `errors` is given.
    """
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        ["/bin/sh", "-c", _GUARD],
        stdin=subprocess.PIPE,
        stdout=quiet,
        stderr=quiet,
        process_group=0,
    ) as guard:
        child = None
        try:
            child = subprocess.Popen(
                argv,
                env=env,
                stdin=quiet,
                stdout=output,
                stderr=errors or output,
                pass_fds=pass_fds,
                process_group=guard.pid,
            )
            try:
                yield child
            finally:
                child.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(grace_s)
                _signal_and_wait(guard.pid, signal.SIGTERM, _LEFTOVER_GRACE_S)
        finally:
            _signal_and_wait(guard.pid, signal.SIGKILL, _KILL_WAIT_S)
            if child:
                child.poll()


def _signal_and_wait(group: int, number: int, timeout_s: float) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, number)
    deadline = time.monotonic() + timeout_s
    while any(_is_member(pid, group) for pid in psutil.pids()) and time.monotonic() < deadline:
        time.sleep(0.02)


def _is_member(pid: int, group: int) -> bool:
    try:
        if pid == group or os.getpgid(pid) != group:
            return False
        process = psutil.Process(pid)
        # A process shows as a zombie once its main thread ends, while others may still run.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except (OSError, psutil.Error):
        return False
