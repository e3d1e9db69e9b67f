"""Runs the server: passes signals on, and stops it unless its receipts are in order."""

import contextlib
import http.client
import math
import signal
import ssl
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from glmpatch.errors import GlmpatchError
from glmpatch.host.process_group import process_group
from glmpatch.patching.builtin import RECEIPTS_VARIABLE
from glmpatch.serving.at_work import at_work
from glmpatch.serving.registry import Node

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_POLL_S = 0.2


class StartError(GlmpatchError):
    """The server did not come up as it should, and has been stopped."""


def supervise(
    argv: Sequence[str],
    node: Node,
    is_up: Callable[[], bool],
    *,
    environment: Mapping[str, str],
    grace_s: float,
    deadline_s: float = math.inf,
    required: Sequence[str] = (),
    early_exit_raises: bool = False,
) -> int:
    """Return the server's exit code. Its receipts are judged once `is_up()`.

    It has `deadline_s` for that, and the `required` patches must then be at work.
    A server that is still there `grace_s` after a signal to stop is killed.
    """
    environment = {**environment, RECEIPTS_VARIABLE: str(node.folder)}
    received: list[int] = []
    kill_at, give_up_at, failure = math.inf, time.monotonic() + deadline_s, None
    before = _on_signals((*_STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2), received.append)
    with process_group(argv, environment, grace_s=grace_s) as server:
        starting = True
        while server.poll() is None and not failure:
            while received:
                server.send_signal(number := received.pop(0))
                if number in _STOP_SIGNALS:
                    kill_at, starting = min(kill_at, time.monotonic() + grace_s), False
            if time.monotonic() > kill_at:
                server.kill()
            elif starting and is_up():
                failure, starting = _judge(node, required), False
            elif starting and time.monotonic() > give_up_at:
                late = f"it was not ready in {deadline_s:g} s (see VLLM_ENGINE_READY_TIMEOUT_S)"
                failure = _stopped_because([late, *node.problems()])
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(_POLL_S)
    code = server.returncode if server.returncode >= 0 else 128 - server.returncode
    if starting and early_exit_raises and not failure:
        failure = f"vLLM ended with exit code {code} before it was ready"
    if not failure:
        return code
    # Another start may follow, and a signal that came in the meantime must prevent it.
    for number, handler in before.items():
        signal.signal(number, handler)
    if stops := [number for number in received if number in _STOP_SIGNALS]:
        say(failure)
        return 128 + stops[0]
    raise StartError(failure)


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


def is_healthy(host: str, port: int, *, tls: bool = False) -> bool:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    if tls:
        # This asks our own child whether it is up. Its certificate names some other host.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection: http.client.HTTPConnection = http.client.HTTPSConnection(
            host, port, timeout=2, context=context
        )
    else:
        connection = http.client.HTTPConnection(host, port, timeout=2)
    try:
        with contextlib.closing(connection):
            connection.request("GET", "/health")
            # A middleware may refuse us, but then the server is up.
            return connection.getresponse().status < 500
    except ssl.SSLError:
        return True  # Up, and it wants a client certificate.
    except (OSError, http.client.HTTPException):
        return False


def ready_line(node: Node) -> str:
    where = "" if node.port is None else f" on port {node.port}"
    fallback = "FELL BACK TO " if node.fallback() else ""
    return f"ready{where}; {fallback}{at_work(node.receipts()).summary()}"


def say(line: str) -> None:
    print(f"glmpatch: {line}", file=sys.stderr, flush=True)


def _judge(node: Node, required: Sequence[str]) -> str | None:
    """Marks the node as ready, or says why it is not."""
    work = at_work(node.receipts())
    for line in work.lines() if node.patches and not node.fallback() else ():
        say(line)
    idle = [name for name in required if name not in work.patches]
    problems = node.problems() + [f"GLMPATCH_REQUIRE names {n}, which is not at work" for n in idle]
    if problems:
        return _stopped_because(problems)
    say(ready_line(node))
    node.mark_ready()
    return None


def _stopped_because(problems: Sequence[str]) -> str:
    return "\n  ".join(["stopped the server, because:", *problems])
