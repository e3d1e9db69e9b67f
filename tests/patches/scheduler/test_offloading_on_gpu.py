"""vLLM's KV offloading beside the default patches, on `mini-rank` servers of up to 14 GiB."""

import json
import random
import statistics
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from bench.scheduler.workloads import fresh_tokens
from glmpatch.evaluation.client import Client
from glmpatch.evaluation.gate.prompts import Batch, PromptSet
from glmpatch.evaluation.gate.verdict import judge
from glmpatch.serving.at_work import at_work
from glmpatch.serving.process import running_server
from support import gpu_serving, small_gate
from support.gpu_serving import say

pytestmark = pytest.mark.gpu

BLOCK, BLOCKS = 64, 256
GRAPHS = {
    "decode_cudagraph_capture_request_sizes": [1, 4],
    "prefill_cudagraph_capture_token_sizes": [32, 256],
}
ARGS = [
    *small_gate.ARGS,
    "--kv-offloading-size=1",
    f"--num-gpu-blocks-override={BLOCKS}",
    "--tensor-parallel-size=1",
    "--max-model-len=12288",
    "--enable-prompt-tokens-details",
    f"--compilation-config={json.dumps(GRAPHS)}",
]
REPLAYS = {"replay", "inputs", "verification", "drafts"}


def prompt_set():
    """Four users whose conversations do not fit together, so each takes blocks just freed.

    A turn of one token frees its blocks before they are stored, and the next turn reads them.
    """
    rng = random.Random(1)
    texts = {f"user {i}": fresh_tokens(rng, 5400) for i in range(4)}
    turns = [
        Batch(f"{length} of {name}", [(name, length)], new, arrival="overlapping")
        for length, new in ((5100, 1), (5200, 40), (5300, 1), (5400, 40))
        for name in texts
    ]
    return PromptSet(texts, [*(Batch(name, [(name, 5000)]) for name in texts), *turns])


@pytest.fixture(scope="module")
def sides(tmp_path_factory):
    """The patched server, and a future of stock's recording."""
    folder = gpu_serving.checkpoint(tmp_path_factory, "mini-rank")
    out = gpu_serving.output_folder(tmp_path_factory, "offloading")
    options = {"log_path": out / "patched.log", "timeout_s": gpu_serving.START_TIMEOUT_S}
    with ThreadPoolExecutor(1) as pool:
        stock = pool.submit(small_gate.stock_reference, folder, out, prompt_set())
        with running_server(str(folder), args=ARGS, env={"GLMPATCH": "on"}, **options) as server:
            say(f"{server.phases}\n{at_work(server.receipts()).summary()}")
            yield server, stock


def counts(server):
    """Replays, and the tokens that were "restored"."""
    found = small_gate.replays(server)
    found["restored"] = Client(server.url).counters()["vllm:external_prefix_cache_hits_total"]
    return found


def generate(client, prompt, tokens):
    """With no log-probabilities, so that all three of `step_graph`'s graphs serve it."""
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    answer = client.json("/v1/completions", body | {"return_token_ids": True})
    return answer["choices"][0]["token_ids"]


@contextmanager
def others_decoding(client):
    """Two of them, so that one goes on while the other starts again."""
    stop, under_way = threading.Event(), threading.Event()

    def decode(tokens):
        rng = random.Random(tokens)
        while not stop.is_set():
            generate(client, fresh_tokens(rng, 20), tokens)
            under_way.set()

    with ThreadPoolExecutor(2) as pool:
        users = [pool.submit(decode, tokens) for tokens in (70, 160)]
        try:
            under_way.wait(client.timeout_s)
            yield
        finally:
            stop.set()
    for user in users:
        user.result()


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


def test_blocks_that_leave_and_return_during_replays_give_the_same_answers(sides):
    server, rng = sides[0], random.Random(0)
    client = Client(server.url, timeout_s=60)
    history, tail = fresh_tokens(rng, 100 * BLOCK), fresh_tokens(rng, 24)
    strangers = [fresh_tokens(rng, len(history)) + tail for _ in range(3)]
    # Replayed steps write this one's keys.
    written = tail + generate(client, tail, 5 * BLOCK)
    # The history grows in turns, the last of which is small enough for our kernels to cache.
    for prompt in (written, history[:4000], history[:-40], history + tail):
        ask(client, prompt)
    prompts = (written, history + tail)
    resident = [[ask(client, prompt) for _ in range(12)] for prompt in prompts]

    first = counts(server)
    with others_decoding(client):
        # These overwrite every block on the GPU, and show what a wrong history would answer.
        others = [ask(client, prompt) for prompt in strangers]
    evicted = counts(server)
    with others_decoding(client):
        cached = [ask(client, prompt)[2] for prompt in prompts]
    evicting, restoring = evicted - first, counts(server) - evicted
    say(f"while evicting, {evicting}; while restoring {cached} tokens, {restoring}")
    # The strangers' chunks have no graph, so their drafts' launches are counted too.
    assert set(evicting) == {*REPLAYS, "last_rows"} and set(restoring) == {*REPLAYS, "restored"}
    assert restoring["restored"] == sum(cached)

    # Alone again, since a step's size decides how it rounds.
    for prompt, loaded, (before, *again) in zip(prompts, cached, resident, strict=True):
        after = ask(client, prompt)
        noise, error = max(distance(before, each) for each in again), distance(before, after)
        say(f"log-probabilities differ by {error}; asked again, by {noise}")
        assert loaded == before[2] == after[2] >= len(prompt) - len(tail) - BLOCK
        assert after[0] in [each[0] for each in (before, *again)]
        assert error <= max(2 * noise, 1e-3)
    say(f"with other histories, by {(wrong := min(distance(before, each) for each in others))}")
    assert max(2 * noise, 1e-3) < wrong


def test_conversations_that_evict_each_other_pass_the_gate(sides):
    server, stock = sides
    before = counts(server)
    recording = small_gate.recorded(server, "patched", prompt_set())
    say(during := counts(server) - before)
    say(verdict := judge(stock.result(), recording))
    assert verdict.passed, str(verdict)
    assert {"replay", "inputs", "drafts"} <= set(during) and during["restored"] > 5000


def test_the_patches_are_at_work_and_were_checked(sides):
    receipts = sides[0].receipts()
    say("\n".join((work := at_work(receipts)).lines()))
    graphs = {"prompt_graph", "step_graph"}
    assert {"short_first", *graphs, *gpu_serving.KERNEL_PATCHES} <= set(work.patches)
    (worker,) = (each["patches"] for each in receipts if each["role"] == "worker")
    assert all(worker["start_check"]["notes"][name]["launches"] for name in graphs)
