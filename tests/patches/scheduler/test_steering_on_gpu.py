"""Both scheduler patches on one `mini-rank` server."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from bench.scheduler.workloads import fresh_tokens
from glmpatch.evaluation.client import Client
from glmpatch.serving.process import running_server
from support import gpu_serving

pytestmark = pytest.mark.gpu

GRAPHS = {
    "decode_cudagraph_capture_request_sizes": [1, 2, 4, 8],
    "prefill_cudagraph_capture_token_sizes": [256],
}
ARGS = [
    "--kv-cache-memory-bytes=400000000",
    "--gpu-memory-utilization=0.1",
    "--tensor-parallel-size=1",
    "--max-model-len=24576",
    "--max-num-seqs=8",
    "--max-num-batched-tokens=1024",
    f"--compilation-config={json.dumps(GRAPHS)}",
    '--speculative-config={"method": "mtp", "moe_backend": "triton", "num_speculative_tokens": 5}',
]


def test_a_steered_server_has_graphs_for_every_length_and_shows_its_decisions(tmp_path_factory):
    with running_server(
        str(gpu_serving.checkpoint(tmp_path_factory, "mini-rank")),
        args=ARGS,
        env={"GLMPATCH_ENABLE": "draft_length"},
        log_path=gpu_serving.output_folder(tmp_path_factory, "scheduler") / "server.log",
        timeout_s=gpu_serving.START_TIMEOUT_S,
    ) as server:
        client = Client(server.url)

        def complete(prompt_tokens, max_tokens):
            prompt = fresh_tokens(random.Random(prompt_tokens), prompt_tokens)
            body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True}
            return client.json("/v1/completions", body)["usage"]["completion_tokens"]

        with ThreadPoolExecutor() as pool:
            assert list(pool.map(complete, (100, 20_000, 50), (500, 4, 200))) == [500, 4, 200]
        page = client.request("/metrics").decode()
        notes = server.receipts()[-1]["patches"]["draft_length"]["notes"]
    assert notes["full_graphs_up_to_requests"] == dict.fromkeys("01235", 8)
    assert all(f"\nglmpatch:{name} " in page for name in ("chunk_tokens", "draft_length"))
