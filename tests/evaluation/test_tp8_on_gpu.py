"""`mini` at TP=8, with no graphs, so that a trace can show that the ranks agree."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from glmpatch.evaluation.client import Client
from glmpatch.evaluation.gate import recorder
from glmpatch.evaluation.gate.prompts import Batch, PromptSet
from glmpatch.evaluation.gate.verdict import judge
from glmpatch.evaluation.target import STOCK
from glmpatch.host.files import write_json
from glmpatch.host.gpus import is_blackwell
from support import gpu_serving
from support.eight_ranks import RANKS, eight_ranks, needs_eight_ranks
from support.gpu_serving import say

pytestmark = [pytest.mark.gpu, needs_eight_ranks]

ARGS = [
    "--max-model-len=4096",
    "--max-num-seqs=16",
    "--max-num-batched-tokens=2048",
    "--gpu-memory-utilization=0.1",
    "--kv-cache-memory-bytes=200000000",
    "--enforce-eager",  # The trace reads each result on the host.
    "--no-enable-mtp",
    '--kernel-config={"enable_flashinfer_autotune": false}',
]


def prompt_set():
    """About a dozen steps. The long prompt's first chunk takes the token-sharded prefill."""
    rng = random.Random(8)
    texts = {f"short {i}": rng.choices(range(256, 19000), k=8 + 3 * i) for i in range(13)}
    short = Batch("short", [(name, len(tokens)) for name, tokens in texts.items()], 4)
    texts["long"] = rng.choices(range(256, 19000), k=2200)
    long = Batch("long", [("long", 2200)], 1, echo=True)
    sparse = Batch("sparse decode", [("long", 2180 + i) for i in range(13)], 4)
    return PromptSet(texts, [short, long, sparse])


@pytest.fixture(scope="module")
def sides(tmp_path_factory):
    folder = gpu_serving.checkpoint(tmp_path_factory, "mini")
    out = gpu_serving.output_folder(tmp_path_factory, "tp8")
    traces = [out / f"rank{rank}.txt" for rank in range(RANKS)]
    for trace in traces:
        trace.write_text("")
    # Ranks that wait in a collective spin on the GPU, so two busy servers only slow each other.
    one_at_a_time = threading.Lock()

    def run(name, env):
        with eight_ranks(folder, out, name, env, ARGS) as server, one_at_a_time:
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
