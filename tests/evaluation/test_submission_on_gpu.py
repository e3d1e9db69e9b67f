"""The main job: submission/, copied alone, serves `mini` at TP=8 and passes the gate.

MTP, CUDA graphs and the launcher's other defaults are on. Only sizes are lowered, so that both
servers fit one GPU. `-s` shows the progress and the figures.
"""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from glmpatch.evaluation.client import Client
from glmpatch.evaluation.gate import acceptance, recorder
from glmpatch.evaluation.gate.samples import with_samples
from glmpatch.evaluation.gate.verdict import judge
from glmpatch.evaluation.target import STOCK
from glmpatch.host.files import write_json
from glmpatch.host.gpus import is_blackwell
from glmpatch.serving.at_work import at_work
from glmpatch.serving.bundle import write_bundle
from support import gpu_serving, preempting
from support.eight_ranks import RANKS, needs_eight_ranks
from support.gpu_serving import say
from support.mini_at_tp8 import prompt_set, serving

pytestmark = [pytest.mark.gpu, needs_eight_ranks]


def serve_and_record(folder, out, name, env):
    with serving(folder, out, name, env) as server:
        log = server.log_path.read_text(errors="replace").splitlines()
        (ready,) = (line for line in log if "glmpatch: ready" in line)
        say(f"{name}: {ready}")
        client = Client(server.url, timeout_s=240)
        recording = with_samples(client, recorder.record_prompts(client, name, prompt_set()))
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
            # Without log-probabilities, verification is replayed too, from the second decode step.
            # The answer outlasts that step even if seven drafts are accepted each time.
            body = {"prompt": recording.prompt_set.texts["short 26"], "max_tokens": 18}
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
        patch.setenv("PYTHONPATH", gpu_serving.without_our_code(os.environ["PYTHONPATH"]))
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
    assert len(verdict.sampling) == 8
    assert [row.limit > 0 for row in verdict.acceptance] == [True] * 3
    assert acceptance.overall(candidate.acceptance[:3]) > 0.5
