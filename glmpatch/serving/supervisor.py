"""Runs the server once: passes signals on, and stops it unless it comes up as it should."""

import contextlib
import math
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from glmpatch.errors import GlmpatchError
from glmpatch.host.exits import say
from glmpatch.host.process_group import process_group
from glmpatch.serving.attempt import Attempt
from glmpatch.serving.watch import Failure

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_POLL_S = 0.1
# A start that has failed has no request to finish, and may be deaf to signals.
_FAILED_GRACE_S = 5.0


class StartError(GlmpatchError):
    """The server did not come up, and is gone. `exit_code` is its own, if it ended by itself."""

    def __init__(self, failure: Failure, exit_code: int | None) -> None:
        super().__init__(failure.cause)
        self.failure, self.exit_code = failure, exit_code


def supervise(
    argv: Sequence[str], environment: Mapping[str, str], attempt: Attempt, *, grace_s: float
) -> int:
    """Return the server's exit code. One still there `grace_s` after a stop signal is killed."""
    received: list[int] = []
    kill_at, starting, failure, code = math.inf, True, None, None
    before = _on_signals((*_STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2), received.append)
    with process_group(argv, environment, grace_s=_FAILED_GRACE_S) as server:
        while server.poll() is None and not failure:
            while received:
                server.send_signal(number := received.pop(0))
                if number in _STOP_SIGNALS:
                    kill_at, starting = min(kill_at, time.monotonic() + grace_s), False
            if time.monotonic() > kill_at:
                server.kill()
            elif starting and (verdict := attempt.check(server.pid)):
                starting, failure = False, verdict if isinstance(verdict, Failure) else None
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(_POLL_S)
        if not failure:
            code = server.returncode if server.returncode >= 0 else 128 - server.returncode
            if not starting:
                return code
            failure = attempt.ended(code)  # Now, since ending the others would hide who was first.
    # Another start may follow, and a signal that came in the meantime must prevent it.
    for number, handler in before.items():
        signal.signal(number, handler)
    if stops := [number for number in received if number in _STOP_SIGNALS]:
        say(failure.cause)
        return 128 + stops[0]
    raise StartError(failure, code)


def exit_on_signals() -> None:
    """Being told to stop unwinds as Ctrl-C does, so that child processes are ended too."""
    _on_signals((signal.SIGTERM, signal.SIGHUP), lambda number: sys.exit(128 + number))


def _on_signals(numbers: Sequence[int], handler: Callable[[int], object]) -> dict[int, Any]:
    """Returns the handlers that were there before."""
    return {
        number: signal.signal(number, lambda received, _frame: handler(received))
        for number in numbers
        # Under nohup, a hang-up must stay ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN
    }
