"""The main job: submission/, copied alone, serves `mini` at TP=8 and passes the gate.

MTP, CUDA graphs and the launcher's other defaults are on. Only sizes are lowered, so that both
servers fit one GPU. `-s` shows the progress and the figures.
"""

import json
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from glmpatch.evaluation.client import Client
from glmpatch.evaluation.gate import acceptance, recorder
from glmpatch.evaluation.gate.prompts import Batch, PromptSet
from glmpatch.evaluation.gate.verdict import judge
from glmpatch.evaluation.target import STOCK
from glmpatch.host.files import write_json
from glmpatch.host.gpus import gpu_count, is_blackwell
from glmpatch.serving.at_work import at_work
from glmpatch.serving.bundle import write_bundle
from glmpatch.serving.process import running_server
from support import gpu_serving, preempting
from support.eight_ranks import RANKS, eight_ranks, needs_eight_ranks
from support.gpu_serving import say

pytestmark = [pytest.mark.gpu, needs_eight_ranks]

GRAPHS = {
    "decode_cudagraph_capture_request_sizes": [4, 32],
    "prefill_cudagraph_capture_token_sizes": [64, 1280],
}
ARGS = [
    "--max-model-len=4096",
    "--max-num-seqs=32",
    "--max-num-batched-tokens=2048",
    "--gpu-memory-utilization=0.05",
    "--kv-cache-memory-bytes=200000000",
    f"--compilation-config={json.dumps(GRAPHS)}",
    '--kernel-config={"enable_flashinfer_autotune": false}',
    "--speculative-config.moe_backend=triton",
]


def prompt_set():
    """About thirty steps. The long prompt's first chunk takes the token-sharded prefill."""
    rng = random.Random(8)
    texts = {f"short {i}": rng.choices(range(256, 19000), k=6 + i // 2) for i in range(27)}
    short = Batch("short", [(name, len(tokens)) for name, tokens in texts.items()])
    texts["long"] = rng.choices(range(256, 19000), k=2200)
    long = Batch("long", [("long", 2200)], 1, echo=True)
    sparse = Batch("sparse decode", [("long", 2177 + i) for i in range(13)])
    # From 1,024 tokens the residual is sharded by token, also in a graph of ours.
    sized = [
        Batch(f"a step of {n}", [("long", n)], 1, n < 99, "alone") for n in (64, 65, 1280, 1281)
    ]
    texts["other"] = rng.choices(range(256, 19000), k=2100)
    texts["long"] += rng.choices(range(256, 19000), k=600)
    turns = [("long", 2800, 14), ("other", 1100, 8), ("short 0", 6, 4), ("other", 1200, 4)]
    turns += [("long", 2500, 10), ("other", 2049, 8)]
    overlapping = [
        Batch(f"{n} of {t}", [(t, n)], new, arrival="overlapping") for t, n, new in turns
    ]
    return PromptSet(texts, [short, long, sparse, *sized, *overlapping])


def without_our_code(path):
    def holds_ours(folder):
        return any(Path(folder, name).is_dir() for name in ("glmpatch", "glmpatch_kernels"))

    return os.pathsep.join(each for each in path.split(os.pathsep) if not holds_ours(each))


def serving(folder, out, name, env):
    if env is STOCK and gpu_count() < RANKS:
        # Eight more ranks would double every step's time. Sums in another order only make the
        # gate harder to pass, since its limits come from this server's second pass.
        options = {"log_path": out / f"{name}.log", "timeout_s": gpu_serving.START_TIMEOUT_S}
        args = [*ARGS, "--tensor-parallel-size=1"]
        return running_server(str(folder), args=args, env=env, **options)
    return eight_ranks(folder, out, name, env | preempting.ENVIRONMENT, ARGS)


def serve_and_record(folder, out, name, env):
    with serving(folder, out, name, env) as server:
        log = server.log_path.read_text(errors="replace").splitlines()
        (ready,) = (line for line in log if "glmpatch: ready" in line)
        say(f"{name}: {ready}")
        client = Client(server.url, timeout_s=240)
        recording = recorder.record_prompts(client, name, prompt_set())
        recording.save(out / f"{name}.json")
        say(f"{name} is recorded; drafts: {recording.acceptance}")
        preempted = tokens = None
        if env is STOCK:
            recording = recorder.with_repeat(client, recording)
            recording.save(out / f"{name}.json")
            say(f"{name} is calibrated")
        else:
            preempted = preempting.with_preemptions(client, recording)
            preempted.save(out / f"{name}.preempted.json")
            # Without log-probabilities, verification is replayed too.
            body = {"prompt": recording.prompt_set.texts["short 26"], "max_tokens": 10}
            body |= {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
            replies = (client.json("/v1/completions", body | {"logprobs": n}) for n in (None, 1))
            tokens = [reply["choices"][0]["token_ids"] for reply in replies]
        write_json(out / f"{name}.receipts.json", receipts := server.receipts())
    found = {"recording": recording, "preempted": preempted, "tokens": tokens}
    return SimpleNamespace(ready=ready, receipts=receipts, **found)


@pytest.fixture(scope="module")
def sides(tmp_path_factory):
    folder = gpu_serving.checkpoint(tmp_path_factory, "mini")
    out = gpu_serving.output_folder(tmp_path_factory, "submission")
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    copy = shutil.move(write_bundle(tmp_path_factory.mktemp("bundle")), elsewhere)
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setattr("glmpatch.serving.process.submission_folder", lambda: copy)
        patch.setenv("PYTHONPATH", without_our_code(os.environ["PYTHONPATH"]))
        futures = {
            name: pool.submit(serve_and_record, folder, out, name, env)
            for name, env in (("patched", {"GLMPATCH": "on"}), ("stock", STOCK))
        }
        for name, future in futures.items():
            future.add_done_callback(lambda f, name=name: say(f"{name}: {f.exception() or 'done'}"))
    return futures


def test_the_ready_line_names_our_kernels(sides):
    patched = sides["patched"].result()
    work = at_work(patched.receipts)
    say("\n".join(work.lines()))
    assert {rank for rank, _ in gpu_serving.kernel_entries(patched.receipts)} == set(range(RANKS))
    # On Blackwell, the plan may rightly keep stock's kernels.
    for op in work.ops if is_blackwell() else gpu_serving.KERNEL_PATCHES:
        assert op in work.ops
        assert op in patched.ready.partition("kernels:")[2].partition("other patches")[0]
    assert "stock vLLM" in sides["stock"].result().ready


def test_every_rank_replays_its_steps(sides):
    patched = sides["patched"].result()
    gpu_serving.require_replays(patched.receipts)
    assert patched.tokens[0] == patched.tokens[1]


@pytest.mark.parametrize("kind", ["recording", "preempted"])
def test_the_gate_passes_against_stock_with_accepted_drafts(sides, kind):
    reference = sides["stock"].result().recording
    candidate = getattr(sides["patched"].result(), kind)
    verdict = judge(reference, candidate)
    say(verdict)
    assert verdict.passed, str(verdict)
    assert len(verdict.rows) >= 4
    assert [row.limit > 0 for row in verdict.acceptance] == [True] * 3
    assert acceptance.overall(candidate.acceptance[:3]) > 0.5
