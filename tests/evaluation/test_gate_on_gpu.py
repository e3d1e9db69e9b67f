"""The gate on real servers, with MTP and CUDA graphs: it passes ours, and fails planted faults.

Up to nine `mini-rank` servers, of about 12 GiB each, share one GPU and run once for all tests.
Only those that the selected tests name are started. `-s` shows the figures.
"""

import json
import math
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from glmpatch.checkpoint.files import read_marker
from glmpatch.evaluation.client import Client, ServerError
from glmpatch.evaluation.gate import acceptance, recorder, sanity
from glmpatch.evaluation.gate.measures import summarise
from glmpatch.evaluation.gate.recording import Recording
from glmpatch.evaluation.gate.samples import with_samples
from glmpatch.evaluation.gate.steps import second_configuration
from glmpatch.evaluation.gate.verdict import judge
from glmpatch.evaluation.target import STOCK, Server
from glmpatch.host.files import write_json
from glmpatch.host.gpus import is_blackwell
from glmpatch.serving.at_work import at_work
from glmpatch.serving.process import running_server
from support import gpu_serving, preempting
from support.gpu_serving import say

pytestmark = pytest.mark.gpu

FAULTS = {
    "swapped_scales": "moe",
    "bf16_bias": "moe",
    "shifted_indices": "sparse_mla",
    "stale_metadata": "prompt_graph",
}
GRAPHS = {
    "decode_cudagraph_capture_request_sizes": [1, 4, 8, 16, 32],
    "prefill_cudagraph_capture_token_sizes": [8, 32, 160, 512, 1024, 2048, 3072],
}
ARGS = [
    "--tensor-parallel-size=1",
    "--max-model-len=40960",
    "--max-num-seqs=32",
    "--max-num-batched-tokens=4096",
    "--gpu-memory-utilization=0.1",
    "--kv-cache-memory-bytes=600000000",
    f"--compilation-config={json.dumps(GRAPHS)}",
    '--kernel-config={"enable_flashinfer_autotune": false}',
    '--speculative-config={"method": "mtp", "moe_backend": "triton"}',
]


@dataclass
class Outcome:
    recording: Recording
    checks: list
    receipts: list
    preempted: Recording | None = None


def run_server(folder, out, name, env, args):
    with running_server(
        str(folder),
        args=[*ARGS, *args],
        env=env | preempting.ENVIRONMENT,
        log_path=out / f"{name}.log",
        timeout_s=gpu_serving.START_TIMEOUT_S,
    ) as server:
        say(f"{name} is up")
        write_json(out / f"{name}.receipts.json", server.receipts())
        client = Client(server.url, timeout_s=120)
        recording = with_samples(client, recorder.record(client, name))
        recording.save(out / f"{name}.json")
        say(f"{name} is recorded; drafts: {recording.acceptance}")
        if name == "stock":
            recording = recorder.with_repeat(client, recording)
            recording.save(out / f"{name}.json")
        checks, preempted = [], None
        if name == "patched":
            checks = list(sanity.run_checks(client, synthetic=Server(client, name).synthetic))
            preempted = preempting.with_preemptions(client, recording)
        return Outcome(recording, checks, server.receipts(), preempted)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return gpu_serving.checkpoint(tmp_path_factory, "mini-rank")


@pytest.fixture(scope="module")
def servers(folder, tmp_path_factory, request) -> dict[str, Future]:
    """Each server's finished future, so that one failure costs only the tests that need it."""
    out = gpu_serving.output_folder(tmp_path_factory, "gate")
    setups = {
        "stock": (STOCK, []),
        "second": (STOCK, second_configuration()),
        "patched": ({"GLMPATCH": "on"}, []),
    }
    selected = " ".join(item.name for item in request.session.items)
    unchecked = {"GLMPATCH_DISABLE": "start_check"}  # It would find some before the gate can.
    others = {f: gpu_serving.with_fault(f) | unchecked for f in (*FAULTS, "misrouted_draft")}
    others["draft_nvfp4"] = {"GLMPATCH": "on", "GLMPATCH_ENABLE": "draft_nvfp4"}
    setups |= {name: (env, []) for name, env in others.items() if name in selected}
    with ThreadPoolExecutor(len(setups)) as pool:
        futures = {
            n: pool.submit(run_server, folder, out, n, *setup) for n, setup in setups.items()
        }
        for name, future in futures.items():
            future.add_done_callback(lambda f, name=name: say(f"{name}: {f.exception() or 'done'}"))
    return futures


@pytest.fixture(params=["second configuration", "second pass"])
def reference(request, servers):
    """Calibrated as a launched reference is, and as one that already runs is."""
    stock = servers["stock"].result().recording
    if request.param == "second pass":
        return stock
    return stock.calibrated_by(servers["second"].result().recording)


def test_the_patched_server_passes(servers, reference):
    verdict = judge(reference, servers["patched"].result().recording)
    say(verdict)
    assert verdict.passed, str(verdict)
    assert len(verdict.rows) == 10
    assert min(row.positions for row in verdict.rows) >= 40
    assert len(verdict.acceptance) == 3
    assert len(verdict.sampling) == 8
    assert not verdict.notes


def test_requests_that_are_preempted_and_resumed_pass(servers, reference):
    verdict = judge(reference, servers["patched"].result().preempted)
    say(verdict)
    assert verdict.passed, str(verdict)


def test_steps_were_replayed(servers):
    gpu_serving.require_replays(servers["patched"].result().receipts)


@pytest.mark.parametrize("name", ["stock", "patched", "draft_nvfp4"])
def test_most_drafts_are_accepted(servers, reference, name):
    recording = servers[name].result().recording
    assert 0.5 < acceptance.overall(recording.acceptance[:3]) < 0.9
    assert (verdict := judge(reference, recording)).passed, str(verdict)
    if name == "draft_nvfp4" and not is_blackwell():
        assert name in at_work(servers[name].result().receipts).patches


def test_only_acceptance_shows_a_misrouted_draft(servers, reference):
    verdict = judge(reference, servers["misrouted_draft"].result().recording)
    say(verdict)
    assert verdict.failures
    assert all(failure.startswith("MTP: draft") for failure in verdict.failures), str(verdict)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails(folder, servers, reference, fault):
    if fault == "swapped_scales" and not read_marker(folder).get("unequal_scales"):
        pytest.skip("gate and up have equal scales in this checkpoint")
    if is_blackwell():
        ops = at_work(servers["patched"].result().receipts).ops
        if FAULTS[fault] not in ops:
            pytest.skip("the plan keeps stock's kernel, which the fault does not touch")
    error = servers[fault].exception()
    if isinstance(error, ServerError) and " nan" in str(error).lower():
        say(f"{fault} failed the gate outright: {error}")
        return
    verdict = judge(reference, servers[fault].result().recording)
    say(verdict)
    assert not verdict.passed, str(verdict)


def test_the_api_works_and_meaning_is_not_claimed(servers):
    checks = servers["patched"].result().checks
    assert [c.outcome for c in checks] == ["passed"] * 8 + ["not applicable"] * 7, checks
    (structured,) = (each for each in checks if each.name == "structured output")
    assert structured.detail.startswith("with MTP"), structured


def test_our_kernels_ran_only_in_the_patched_server(servers):
    for entry in gpu_serving.kernel_entries(servers["stock"].result().receipts).values():
        assert (entry["state"], entry["launches"]) == ("off", {})
    for key, entry in gpu_serving.kernel_entries(servers["patched"].result().receipts).items():
        say(f"{key}: launched {entry['launches']}, declined {entry['declined']}")
        assert entry["state"] == "applied"
        if not is_blackwell():  # There, the plan may rightly keep stock's kernels.
            assert entry["launches"]
            assert not entry["declined"]


def test_patched_is_no_further_from_transformers_than_stock(servers, folder):
    import torch

    from support.against_transformers import distances_from_transformers

    recordings = {name: servers[name].result().recording for name in ("stock", "patched")}
    found = distances_from_transformers(folder, recordings)
    torch.cuda.empty_cache()
    rows = [
        (group, len(positions), summarise(positions), summarise(found["patched"][group]))
        for group, positions in found["stock"].items()
    ]
    for group, count, stock, patched in rows:
        say(f"{group}, {count} positions:\n  stock   {stock}\n  patched {patched}")
    for group, count, stock, patched in rows:
        assert stock.flipped < 0.5, f"{group}: the two models have little in common"
        assert patched.drift <= stock.drift * (1.1 + 3 / math.sqrt(count)), str(group)
