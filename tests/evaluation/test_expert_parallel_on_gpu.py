"""Eight ranks with --enable-expert-parallel keep every patch but `moe`, and pass the gate.

On one GPU `start_check` takes minutes. GLMPATCH_DISABLE=start_check leaves it out.
"""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from glmpatch.evaluation.gate.prompts import Batch, PromptSet
from glmpatch.evaluation.gate.verdict import judge
from glmpatch.host.files import write_json
from glmpatch.host.gpus import gpu_count, is_blackwell
from glmpatch.serving.at_work import at_work
from support import gpu_serving, small_gate
from support.eight_ranks import RANKS, eight_ranks, needs_eight_ranks
from support.gpu_serving import say

pytestmark = [pytest.mark.gpu, needs_eight_ranks]

GRAPHS = {
    "decode_cudagraph_capture_request_sizes": [2, 4],
    "prefill_cudagraph_capture_token_sizes": [64, 384],
}
ARGS = [
    *small_gate.ARGS,
    "--enable-expert-parallel",
    "--max-model-len=4096",
    "--attention-config.sparse_mla_shard_q_min_tokens=256",
    f"--compilation-config={json.dumps(GRAPHS)}",
]


def prompt_set():
    """About fifteen steps."""
    rng = random.Random(8)
    texts = {f"short {i}": rng.choices(range(256, 19000), k=10 + 4 * i) for i in range(3)}
    short = Batch("short", [(name, len(tokens)) for name, tokens in texts.items()], 10)
    texts["long"] = rng.choices(range(256, 19000), k=2480)
    # Both end with a step in the larger graph: the first in ours, the second sharded by vLLM.
    long = Batch("long", [("long", 2200)], 1, echo=True)
    turn = Batch("turn", [("long", 2480)], 10)
    return PromptSet(texts, [short, long, turn])


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = gpu_serving.checkpoint(tmp_path_factory, "mini", shallow=True)
    out = gpu_serving.output_folder(tmp_path_factory, "expert_parallel")
    with ThreadPoolExecutor(1) as pool:
        stock = pool.submit(small_gate.stock_reference, folder, out, prompt_set())
        with eight_ranks(folder, out, "patched", {"GLMPATCH": "on"}, ARGS) as server:
            say(f"{server.phases}\n{at_work(server.receipts()).summary()}")
            before = small_gate.replays(server)
            recording = small_gate.recorded(server, "patched", prompt_set())
            replays = small_gate.replays(server) - before
            write_json(out / "patched.receipts.json", receipts := server.receipts())
            yield SimpleNamespace(
                stock=stock, recording=recording, replays=replays, receipts=receipts
            )


def test_the_gate_passes_against_stock(served):
    say(verdict := judge(served.stock.result(), served.recording))
    assert verdict.passed, str(verdict)
    assert len(verdict.rows) == 4 and len(verdict.acceptance) == 3


def test_only_moe_is_left_to_stock(served):
    work = at_work(served.receipts)
    say("\n".join([*work.lines(), f"replayed {served.replays}"]))
    workers = [each["patches"] for each in served.receipts if each["role"] == "worker"]
    assert len(workers) == RANKS
    for patches in workers:
        assert patches["moe"]["declined"] == ["--enable-expert-parallel is not supported"]
        assert not patches["moe"]["launches"]
        assert not [name for name, entry in patches.items() if "failed" in entry]
    assert {"draft_rows", "padding", "step_graph", "short_first"} <= set(work.patches)
    assert {"inputs", "drafts"} <= set(served.replays)
    if not is_blackwell():  # There, the plan may rightly keep stock's kernels.
        alone = {"sparse_mla", "indexer", "projections", "fused_q", "o_proj", "prompt_graph"}
        by_trial = {"split", "borrowed_weights"} if gpu_count() >= RANKS else set()
        assert set(work.ops) - by_trial == alone
        assert "draft_graph" in work.patches and served.replays["replay"]
