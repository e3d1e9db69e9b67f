"""Whether this machine has the port and the GPUs for a start."""

import contextlib
import errno
import socket
import time
from collections.abc import Iterator, Sequence

from glmpatch.errors import GlmpatchError
from glmpatch.host import gpus
from glmpatch.host.exits import say

_RELEASE_S, _POLL_S = 60.0, 0.5
_NOISE_BYTES = 256 << 20


@contextlib.contextmanager
def claimed(address: tuple[str, int] | None) -> Iterator[None]:
    """Keeps other launchers off this port, which vLLM will not hold until it has loaded.

    The claim is a name in Linux's abstract namespace. Like the port, it is seen by every user
    of this network, and ends with the process.
    """
    with socket.socket(socket.AF_UNIX) as claim:
        if address:
            try:
                claim.bind(f"\0glmpatch-port-{address[1]}")
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                message = f"PORT {address[1]} is in use by the launcher of another start"
                raise GlmpatchError(message) from None
            _check_bind(*address)
        yield


def wait_until_free(
    address: tuple[str, int] | None, before: Sequence[gpus.Gpu], share: float
) -> None:
    """The driver frees a dead try's memory after its processes have gone. Raises for the port.

    The next needs `share` of each GPU. Other servers may have taken the rest.
    """
    deadline = time.monotonic() + _RELEASE_S
    needed = [min((gpu.free_bytes or 0) - _NOISE_BYTES, share * gpu.total_bytes) for gpu in before]
    while any(map(_lacks, gpus.visible_gpus(), needed)):
        if time.monotonic() > deadline:
            say(f"warning: after {_RELEASE_S:g} s, the GPUs still have less free than at first")
            break
        time.sleep(_POLL_S)
    if address:
        _check_bind(*address)


def _lacks(gpu: gpus.Gpu, needed_bytes: float) -> bool:
    return gpu.free_bytes is not None and gpu.free_bytes < needed_bytes


def _check_bind(host: str, port: int) -> None:
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except OSError as error:
        raise GlmpatchError(f"cannot serve on {host}, PORT {port}: {error.strerror}") from error


def check_gpus(needed: int, found: int) -> None:
    if found < needed:
        advice = (
            "Check CUDA_VISIBLE_DEVICES, or lower --tensor-parallel-size."
            if found
            else "Check the driver and CUDA_VISIBLE_DEVICES. DRY_RUN=1 needs no GPU."
        )
        raise GlmpatchError(f"too few GPUs: this node needs {needed} and has {found}. {advice}")
