"""JSON requests between one user's processes, on a name in Linux's abstract socket namespace.

No file is involved, so a full, read-only or cleaned folder does not matter. A name ends with the
process that holds it.
"""

import contextlib
import json
import os
import re
import socket
import socketserver
import struct
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_TIMEOUT_S = 5.0
_POLL_S = 0.05


def ask(name: str, request: object) -> Any:
    """The answer. Raises OSError if there is none."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_TIMEOUT_S)
        connection.connect(f"\0{name}")
        _require_own(connection)
        _send(connection, request)
        return _receive(connection)


@contextlib.contextmanager
def answering(name: str, answer: Callable[[Any], object]) -> Iterator[None]:
    """Calls `answer` for each request, in a thread of its own."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with contextlib.suppress(OSError):
                _require_own(self.request)
                _send(self.request, answer(_receive(self.request)))

    class Server(socketserver.ThreadingUnixStreamServer):
        daemon_threads, request_queue_size = True, socket.SOMAXCONN

    with Server(f"\0{name}", Handler) as server:
        threading.Thread(target=server.serve_forever, args=(_POLL_S,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


def names(prefix: str) -> set[str]:
    """Those that some process holds now."""
    table = Path("/proc/net/unix").read_text(errors="replace")
    return set(re.findall(rf" @({re.escape(prefix)}[\w-]*)", table))


def _require_own(connection: socket.socket) -> None:
    """Such names have no permissions, so each side checks the other."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    if struct.unpack("iII", credentials)[1] != os.geteuid():
        raise PermissionError("the other side is another user's")


def _send(connection: socket.socket, value: object) -> None:
    connection.sendall(json.dumps(value, default=str).encode() + b"\n", socket.MSG_NOSIGNAL)


def _receive(connection: socket.socket) -> Any:
    with connection.makefile("rb") as stream:
        if not (line := stream.readline()).endswith(b"\n"):
            raise ConnectionResetError("the other side has ended")
    return json.loads(line)
