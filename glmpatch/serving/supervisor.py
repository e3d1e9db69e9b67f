"""Runs the server: passes signals on, and stops it unless its receipts are in order."""

import contextlib
import http.client
import math
import os
import signal
import ssl
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

from glmpatch.errors import GlmpatchError
from glmpatch.host.process_group import process_group
from glmpatch.patching.builtin import RECEIPTS_VARIABLE
from glmpatch.serving.registry import Node
from glmpatch.serving.status import receipt_lines

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_POLL_S = 0.2


def supervise(argv: Sequence[str], node: Node, is_up: Callable[[], bool], *, grace_s: float) -> int:
    """Return the server's exit code. Its receipts are judged once `is_up()`.

    A server that is still there `grace_s` after a signal to stop is killed.
    """
    environment = os.environ | {RECEIPTS_VARIABLE: str(node.folder)}
    received: list[int] = []
    kill_at = math.inf
    _on_signals((*_STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2), received.append)
    with process_group(argv, environment, grace_s=grace_s) as server:
        checked = False
        while server.poll() is None:
            while received:
                server.send_signal(number := received.pop(0))
                if number in _STOP_SIGNALS:
                    kill_at = min(kill_at, time.monotonic() + grace_s)
            if time.monotonic() > kill_at:
                server.kill()
            elif not checked and kill_at == math.inf and is_up():
                _judge(node)
                checked = True
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(_POLL_S)
    return server.returncode if server.returncode >= 0 else 128 - server.returncode


def exit_on_signals() -> None:
    """Being told to stop unwinds as Ctrl-C does, so that child processes are ended too."""
    _on_signals((signal.SIGTERM, signal.SIGHUP), lambda number: sys.exit(128 + number))


def _on_signals(numbers: Sequence[int], handler: Callable[[int], object]) -> None:
    for number in numbers:
        # Under nohup, a hang-up must stay ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda received, _frame: handler(received))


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


def _judge(node: Node) -> None:
    problems = node.problems()
    for line in receipt_lines(node.receipts()):
        print(f"glmpatch: {line}", file=sys.stderr)
    if problems:
        raise GlmpatchError("stopped the server, because:\n  " + "\n  ".join(problems))
    node.mark_ready()
    where = "" if node.port is None else f" on port {node.port}"
    patches = ", ".join(node.patches) or "none"
    print(f"glmpatch: ready{where}; patches: {patches}", file=sys.stderr, flush=True)
