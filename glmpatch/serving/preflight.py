"""The checks of this machine that take a second or less."""

import contextlib
import errno
import socket
from collections.abc import Iterator

from glmpatch.errors import GlmpatchError
from glmpatch.host.gpus import gpu_count
from glmpatch.serving.registry import running_nodes


@contextlib.contextmanager
def claimed(address: tuple[str, int] | None) -> Iterator[None]:
    """Keeps other launchers off this port, which vLLM will not hold until it has loaded.

    The claim is a name in Linux's abstract namespace. Like the port, it is seen by every user
    of this network, and ends with the process.
    """
    with socket.socket(socket.AF_UNIX) as claim:
        if address:
            check_port(*address)
            try:
                claim.bind(f"\0glmpatch-port-{address[1]}")
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                message = f"PORT {address[1]} is in use by the launcher of another start"
                raise GlmpatchError(message) from None
        yield


def check_port(host: str, port: int) -> None:
    for node in running_nodes():
        if node.port == port:
            raise GlmpatchError(f"PORT {port} is in use by the launcher with pid {node.pid}")
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except OSError as error:
        raise GlmpatchError(f"cannot serve on {host}, PORT {port}: {error.strerror}") from error


def check_gpus(needed: int, found: int | None = None) -> None:
    found = gpu_count() if found is None else found
    if found < needed:
        advice = (
            "Check CUDA_VISIBLE_DEVICES, or lower --tensor-parallel-size."
            if found
            else "Check the driver and CUDA_VISIBLE_DEVICES. DRY_RUN=1 needs no GPU."
        )
        raise GlmpatchError(f"too few GPUs: this node needs {needed} and has {found}. {advice}")
