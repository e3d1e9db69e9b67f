"""`glmpatch ready`: a readiness probe. /health alone answers before the receipts are judged."""

import argparse
import http.client
import socket
import ssl
import struct
import time

from glmpatch.errors import GlmpatchError
from glmpatch.serving.at_work import at_work
from glmpatch.serving.registry import Dropped, Node, running_nodes

_POLL_S = 0.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, help="default: every launcher of this user")
    parser.add_argument(
        "--wait", type=float, default=0, metavar="SECONDS", help="keep asking for this long"
    )


def run(args: argparse.Namespace) -> int:
    deadline, seen = time.monotonic() + args.wait, False
    while True:
        nodes = [node for node in running_nodes() if args.port in (None, node.port)]
        if seen and not nodes:
            raise GlmpatchError("not ready: the launcher has ended")
        seen = bool(nodes)
        where = "" if args.port is None else f" on port {args.port}"
        cause = next(filter(None, map(_hindrance, nodes)), None) if nodes else f"no launcher{where}"
        if cause is None:
            print(*map(ready_line, nodes), sep="\n")
            return 0
        if not time.monotonic() < deadline:
            raise GlmpatchError(f"not ready: {cause}")
        time.sleep(_POLL_S)


def is_up(node: Node) -> bool:
    """Whether /health answers. A headless node shows no sign but its receipts."""
    if not (node.host and node.port):
        return node.has_all_receipts()
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(node.host, node.host)
    connection = http.client.HTTPConnection(host, node.port, timeout=2)
    try:
        connection.connect()
        if connection.sock.getsockname() == connection.sock.getpeername():
            # Linux lent us the server's own port, which it has not bound yet. After a plain close,
            # it could not for a minute.
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            return False
        if node.tls:
            # This asks our own child whether it is up. Its certificate names some other host.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            connection.sock = context.wrap_socket(connection.sock, server_hostname=host)
        connection.request("GET", "/health")
        # A middleware may refuse us, but then the server is up.
        return connection.getresponse().status < 500
    except ssl.SSLError:
        return True  # Up, and it wants a client certificate.
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()


def ready_line(node: Node) -> str:
    where = "" if node.port is None else f" on port {node.port}"
    dropped = node.dropped()
    parts = [f"DROPPED {each.patch} ({_why(each)})" for each in dropped if each.patch]
    summary = at_work(node.receipts()).summary()
    if stock := next((each for each in dropped if each.patch is None), None):
        summary = f"FELL BACK TO {summary} ({_why(stock)})"
    return "; ".join([f"ready{where}", *parts, summary])


def _why(dropped: Dropped) -> str:
    return dropped.kind + (", in an earlier start" if dropped.remembered else "")


def _hindrance(node: Node) -> str | None:
    if not node.is_ready():
        return "the server is starting, and its receipts have not passed yet"
    if problems := node.problems():
        return "; ".join(problems)
    if not is_up(node):
        return "/health does not answer"
    return None
