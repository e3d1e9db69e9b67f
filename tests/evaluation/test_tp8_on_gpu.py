"""`mini` at TP=8 through the launcher: on eight GPUs where there are eight, or else on one.

On one GPU, each rank poses as a host of its own, with a private /dev/shm (which needs root) and
NCCL over loopback. Weights are really sharded and reduced, but a step takes over a second.
"""

import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest

from glmpatch.evaluation.client import Client
from glmpatch.evaluation.gate import recorder
from glmpatch.evaluation.gate.prompts import Batch, PromptSet
from glmpatch.evaluation.gate.verdict import judge
from glmpatch.evaluation.target import STOCK
from glmpatch.host.files import write_json
from glmpatch.host.gpus import gpu_count, is_blackwell
from glmpatch.host.process_group import process_group
from glmpatch.serving.process import (
    free_port,
    launcher_command,
    launcher_environment,
    running_server,
)
from support import gpu_serving
from support.gpu_serving import say

pytestmark = pytest.mark.gpu

RANKS = 8
ARGS = [
    f"--tensor-parallel-size={RANKS}",
    "--max-model-len=4096",
    "--max-num-seqs=16",
    "--max-num-batched-tokens=2048",
    "--gpu-memory-utilization=0.1",
    "--kv-cache-memory-bytes=200000000",
    "--enforce-eager",  # The trace reads each result on the host.
    "--no-enable-mtp",
    '--kernel-config={"enable_flashinfer_autotune": false}',
]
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


def prompt_set():
    """About a dozen steps. The long prompt's first chunk takes the token-sharded prefill."""
    rng = random.Random(8)
    texts = {f"short {i}": rng.choices(range(256, 19000), k=8 + 3 * i) for i in range(13)}
    short = Batch("short", [(name, len(tokens)) for name, tokens in texts.items()], 4)
    texts["long"] = rng.choices(range(256, 19000), k=2200)
    long = Batch("long", [("long", 2200)], 1, echo=True)
    sparse = Batch("sparse decode", [("long", 2180 + i) for i in range(13)], 4)
    return PromptSet(texts, [short, long, sparse])


@contextmanager
def eight_ranks(folder, out, name, env, cancel):
    options = {"log_path": out / f"{name}.log", "timeout_s": gpu_serving.START_TIMEOUT_S}
    if gpu_count() >= RANKS:
        with running_server(str(folder), args=ARGS, env=env, cancel=cancel, **options) as server:
            yield server
        return

    cluster = [f"--nnodes={RANKS}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]

    def node(rank):
        args = [*ARGS, *cluster, f"--node-rank={rank}", "--disable-custom-all-reduce"]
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


@pytest.fixture(scope="module")
def sides(tmp_path_factory):
    if gpu_count() < RANKS and os.geteuid() != 0:
        pytest.skip("eight ranks on one GPU need root, to give each its own /dev/shm")
    folder = gpu_serving.checkpoint(tmp_path_factory, "mini")
    out = gpu_serving.output_folder(tmp_path_factory, "tp8")
    traces = [out / f"rank{rank}.txt" for rank in range(RANKS)]
    for trace in traces:
        trace.write_text("")
    # Ranks that wait in a collective spin on the GPU, so two busy servers only slow each other.
    one_at_a_time = threading.Lock()

    def run(name, env):
        with eight_ranks(folder, out, name, env, threading.Event()) as server, one_at_a_time:
            say(f"{name} is up")
            write_json(out / f"{name}.receipts.json", server.receipts())
            # Warm-up runs on made-up inputs, which need not be the same on all ranks.
            warm_up = [trace.stat().st_size for trace in traces]
            client = Client(server.url, timeout_s=180)
            recording = recorder.record_prompts(client, name, prompt_set())
            if name == "stock":
                recording = recorder.with_repeat(client, recording)
            recording.save(out / f"{name}.json")
            say(f"{name} is recorded")
            receipts = server.receipts()
        lines = [
            t.read_bytes()[skip:].splitlines() for t, skip in zip(traces, warm_up, strict=True)
        ]
        return SimpleNamespace(recording=recording, receipts=receipts, traces=lines)

    traced = gpu_serving.with_fault("trace_routing") | {"GLMPATCH_TEST_TRACE": str(out)}
    with ThreadPoolExecutor(2) as pool:
        return {n: pool.submit(run, n, env) for n, env in (("stock", STOCK), ("patched", traced))}


def test_all_eight_ranks_leave_a_receipt(sides):
    entries = gpu_serving.kernel_entries(sides["patched"].result().receipts)
    assert {rank for rank, _ in entries} == set(range(RANKS))
    for key, entry in entries.items():
        assert entry["state"] == "applied", key
        assert entry["launches"] or is_blackwell(), (key, entry["declined"])


def test_routing_and_top_k_have_the_same_bits_on_all_ranks(sides):
    first, *others = sides["patched"].result().traces
    say(f"rank 0 traced {len(first)} calls")
    assert first
    for rank, trace in enumerate(others, 1):
        assert trace == first, f"rank {rank} differs from rank 0"


def test_the_gate_passes_against_stock(sides):
    verdict = judge(sides["stock"].result().recording, sides["patched"].result().recording)
    say(verdict)
    assert verdict.passed, str(verdict)
    assert len(verdict.rows) >= 4
