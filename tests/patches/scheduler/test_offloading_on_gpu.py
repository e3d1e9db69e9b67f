"""vLLM's KV offloading beside every default patch, on one `mini-rank` server of about 14 GiB."""

import json
import random
import statistics

import pytest

from bench.scheduler.workloads import fresh_tokens
from glmpatch.evaluation.client import Client
from glmpatch.serving.at_work import at_work
from glmpatch.serving.process import running_server
from support import gpu_serving
from support.gpu_serving import say

pytestmark = pytest.mark.gpu

BLOCK, BLOCKS = 64, 256
GRAPHS = {
    "decode_cudagraph_capture_request_sizes": [1, 4],
    "prefill_cudagraph_capture_token_sizes": [32],
}
ARGS = [
    "--kv-offloading-size=1",
    f"--num-gpu-blocks-override={BLOCKS}",
    "--kv-cache-memory-bytes=200000000",
    "--gpu-memory-utilization=0.1",
    "--tensor-parallel-size=1",
    "--max-model-len=12288",
    "--max-num-seqs=4",
    "--max-num-batched-tokens=2048",
    "--enable-prompt-tokens-details",
    f"--compilation-config={json.dumps(GRAPHS)}",
    '--kernel-config={"enable_flashinfer_autotune": false}',
    '--speculative-config={"method": "mtp", "moe_backend": "triton"}',
]


def ask(client, prompt):
    """The answer's tokens, their log-probabilities, and how much of the prompt was not computed."""
    options = {"max_tokens": 16, "temperature": 0, "ignore_eos": True, "logprobs": 1}
    body = {"prompt": prompt, "return_tokens_as_token_ids": True, **options}
    answer = client.json("/v1/completions", body)
    scores = answer["choices"][0]["logprobs"]
    cached = (answer["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return scores["tokens"], scores["token_logprobs"], cached


def distance(one, other):
    """The mean difference of log-probabilities, until a near-tie has parted the answers.

    Beyond 2,048 tokens not even stock vLLM repeats itself exactly.
    """
    parted = (i for i, (a, b) in enumerate(zip(one[0], other[0], strict=True)) if a != b)
    shared = max(1, next(parted, len(one[0])))
    return statistics.mean(abs(one[1][i] - other[1][i]) for i in range(shared))


def test_an_evicted_conversation_comes_back_and_gives_the_same_answer(tmp_path_factory):
    rng = random.Random(0)
    history, tail = fresh_tokens(rng, 100 * BLOCK), fresh_tokens(rng, 24)
    with running_server(
        str(gpu_serving.checkpoint(tmp_path_factory, "mini-rank")),
        args=ARGS,
        env={"GLMPATCH_ENABLE": "short_first"},
        log_path=gpu_serving.output_folder(tmp_path_factory, "offloading") / "server.log",
        timeout_s=gpu_serving.START_TIMEOUT_S,
    ) as server:
        client = Client(server.url, timeout_s=60)
        # The history grows in turns, the last of which is small enough for our kernels to cache.
        for prompt in (history[:4000], history[:-40], history + tail):
            ask(client, prompt)
        resident, *again = (ask(client, history + tail) for _ in range(12))
        # These overwrite every block on the GPU, and show what a wrong history would answer.
        others = [ask(client, fresh_tokens(rng, len(history)) + tail) for _ in range(3)]
        assert not client.counters()["vllm:external_prefix_cache_hits_total"]
        returned = ask(client, history + tail)
        loaded = client.counters()["vllm:external_prefix_cache_hits_total"]
        working = at_work(server.receipts())
    noise, error = max(distance(resident, each) for each in again), distance(resident, returned)
    wrong = min(distance(resident, other) for other in others)
    say(f"{working.patches} at work; loaded {loaded} of {returned[2]} cached tokens")
    say(f"log-probabilities differ by {error}; asked again, {noise}; other histories, {wrong}")
    assert loaded == returned[2] >= len(history) - BLOCK
    assert returned[0] in [each[0] for each in (resident, *again)]
    assert error <= max(2 * noise, 1e-3) < wrong
    assert {"short_first", *gpu_serving.KERNEL_PATCHES} <= set(working.patches)
