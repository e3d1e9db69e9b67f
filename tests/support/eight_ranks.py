"""A server at TP=8 through the launcher: on eight GPUs where there are eight, or else on one.

On one GPU, each rank poses as a host of its own, with a private /dev/shm (which needs root) and
NCCL over loopback. Weights are really sharded and reduced, but a step takes over a second.
"""

import os
import threading
from contextlib import ExitStack, contextmanager

import pytest

from glmpatch.host.gpus import gpu_count
from glmpatch.host.process_group import process_group
from glmpatch.serving.process import (
    free_port,
    launcher_command,
    launcher_environment,
    running_server,
)
from support import gpu_serving
from support.gpu_serving import say

RANKS = 8
LOOPBACK_ONLY = {
    "VLLM_HOST_IP": "127.0.0.1",
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "OMP_NUM_THREADS": "1",
}
OWN_SHARED_MEMORY = ["unshare", "-m", "sh", "-ec", 'mount -t tmpfs none /dev/shm; exec "$@"', "-"]
needs_eight_ranks = pytest.mark.skipif(
    gpu_count() < RANKS and os.geteuid() != 0,
    reason="eight ranks on one GPU need root, to give each its own /dev/shm",
)


@contextmanager
def eight_ranks(folder, out, name, env, common):
    """Logs go to `out`. TP=8 is the launcher's default, so `common` need not name it."""
    cancel = threading.Event()
    options = {"log_path": out / f"{name}.log", "timeout_s": gpu_serving.START_TIMEOUT_S}
    if gpu_count() >= RANKS:
        with running_server(str(folder), args=common, env=env, **options) as server:
            yield server
        return

    cluster = [f"--nnodes={RANKS}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]

    def node(rank):
        args = [*common, *cluster, f"--node-rank={rank}", "--disable-custom-all-reduce"]
        return args, env | LOOPBACK_ONLY | {"NCCL_HOSTID": f"{name}-{rank}"}

    with ExitStack() as stack:
        others = {}
        for rank in range(1, RANKS):
            args, variables = node(rank)
            others[rank] = stack.enter_context(
                process_group(
                    [*OWN_SHARED_MEMORY, *launcher_command([*args, "--headless"])],
                    launcher_environment(str(folder), 0) | variables,
                    grace_s=1,
                    output=stack.enter_context((out / f"{name}.rank{rank}.log").open("wb")),
                )
            )
        started = threading.Event()

        def watch():
            """Rank 0 would wait for a dead rank until its time is up."""
            while not (started.wait(0.5) or cancel.is_set()):
                for rank in (rank for rank, other in others.items() if other.poll() is not None):
                    log = (out / f"{name}.rank{rank}.log").read_text(errors="replace")
                    say(f"{name}: rank {rank} ended early:\n{log[-3000:]}")
                    cancel.set()
                    break

        threading.Thread(target=watch, daemon=True).start()
        args, variables = node(0)
        try:
            server = stack.enter_context(
                running_server(str(folder), args=args, env=variables, cancel=cancel, **options)
            )
        finally:
            started.set()
        # Together, rather than one after another as the stack unwinds.
        stack.callback(lambda: [other.terminate() for other in others.values()])
        yield server
