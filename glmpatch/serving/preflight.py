"""The checks of this machine that take a second or less."""

import socket

from glmpatch.errors import GlmpatchError
from glmpatch.host.gpus import gpu_count
from glmpatch.serving.registry import running_nodes


def check_port(host: str, port: int) -> None:
    # While vLLM loads, it holds its port in a way that lets a second bind succeed.
    for node in running_nodes():
        if node.port == port:
            raise GlmpatchError(f"PORT {port} is in use by the launcher with pid {node.pid}")
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except OSError as error:
        raise GlmpatchError(f"cannot serve on {host}, PORT {port}: {error.strerror}") from error


def check_gpus(needed: int) -> None:
    found = gpu_count()
    if found < needed:
        advice = (
            "Check CUDA_VISIBLE_DEVICES, or lower --tensor-parallel-size."
            if found
            else "Check the driver and CUDA_VISIBLE_DEVICES. DRY_RUN=1 needs no GPU."
        )
        raise GlmpatchError(f"too few GPUs: this node needs {needed} and has {found}. {advice}")
