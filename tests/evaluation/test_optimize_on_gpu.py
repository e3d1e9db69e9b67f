"""The hand-in: optimize's winner on a log is bundled, copied, launched and gated.

Four `mini-rank` servers of about 14 GiB start in turn. Then four copies start at once, three of
them with a fault. With GLMPATCH_TEST_OUT, a second run keeps what optimize has found.
"""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import requests

from glmpatch.evaluation.benchmark.results import HEADLINE, Results
from glmpatch.evaluation.gate.recording import Recording
from glmpatch.host.ports import free_port
from glmpatch.host.process_group import process_group
from support import agent_log, gpu_serving
from support.gpu_serving import say

pytestmark = pytest.mark.gpu

GRAPHS = {
    "decode_cudagraph_capture_request_sizes": [1, 4, 8],
    "prefill_cudagraph_capture_token_sizes": [160, 640],
}
ARGS = [
    "--tensor-parallel-size=1",
    "--max-model-len=16384",
    "--max-num-seqs=8",
    "--max-num-batched-tokens=4096",
    "--gpu-memory-utilization=0.1",
    "--kv-cache-memory-bytes=600000000",
    f"--compilation-config={json.dumps(GRAPHS)}",
    '--kernel-config={"enable_flashinfer_autotune": false}',
    "--speculative-config.moe_backend=triton",
    "--spec-tokens=3",  # Otherwise stock is also tried with the published 5.
]
# The patch that each must cost, and what the log must say of it.
FAULTS = {
    "stale_settings": ("step_graph", "differs from stock"),
    "failed_capture": ("prompt_graph", "while capturing its graphs"),
    "hung_capture": ("step_graph", "no progress"),
}
WATCHED = {*gpu_serving.KERNEL_PATCHES, "prompt_graph", "step_graph", "start_check"}


def glmpatch(*words, **options):
    say(f"glmpatch {words[0]}")
    return subprocess.run([sys.executable, "-P", "-m", "glmpatch", *map(str, words)], **options)


@pytest.fixture(scope="module")
def winner(tmp_path_factory):
    model = gpu_serving.checkpoint(tmp_path_factory, "mini-rank")
    best = gpu_serving.output_folder(tmp_path_factory, "optimize").absolute() / "best"
    if not (best / "settings.json").exists():
        search = ["--search", "draft_graph=on", "--minutes", 30, "--out", best]
        # The confirmation gets half: a conversation on each route.
        log = agent_log.write(best.with_name("log.jsonl"), agent_log.records(6))
        load = ["--quick", "--repeats", 12, "--prompts", log, "--workloads", "single", "own"]
        glmpatch("optimize", "--model", model, *search, *load, "--", *ARGS, check=True)
    return SimpleNamespace(model=model, folder=best)


@pytest.fixture(scope="module")
def served(winner, tmp_path_factory):
    made, elsewhere = tmp_path_factory.mktemp("bundle"), tmp_path_factory.mktemp("elsewhere")
    glmpatch("bundle", made, "--settings", winner.folder, "--", "--host=127.0.0.1", check=True)
    copy = shutil.move(made / "submission", elsewhere)

    def serve(fault):
        out, port = winner.folder.with_name(fault or "sound"), str(free_port())
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        env = {name: value for name, value in os.environ.items() if "GLMPATCH" not in name}
        if fault:  # What this start remembers must not reach the user's next.
            env |= gpu_serving.with_fault(fault) | {"XDG_CACHE_HOME": str(out / "cache")}
            env.setdefault("VLLM_CACHE_ROOT", str(Path.home() / ".cache/vllm"))
        env["PYTHONPATH"] = gpu_serving.without_our_code(env["PYTHONPATH"])
        env |= {"PORT": port, "MODEL_PATH": str(winner.model)}
        with (
            (out / "server.log").open("wb") as log,
            process_group(["bash", f"{copy}/launch_server.sh"], env, grace_s=60, output=log),
            (out / "verify.log").open("wb") as said,
        ):
            glmpatch("ready", "--port", port, "--wait", gpu_serving.START_TIMEOUT_S, check=True)
            gate = ["--no-server", "--port", port, "--reference", winner.folder / "reference.json"]
            verified = glmpatch("verify", *gate, "--out", out / "gate", stdout=said, stderr=said)
            status = glmpatch("status", "--json", "--port", port, stdout=subprocess.PIPE)
            metrics = requests.get(f"http://127.0.0.1:{port}/metrics", timeout=30).text
        (server,) = json.loads(status.stdout)["servers"]
        lines = (out / "server.log").read_text(errors="replace").splitlines()
        (ready,) = (line for line in lines if line.startswith("glmpatch: ready"))
        say(f"{out.name}: {ready}")
        return SimpleNamespace(
            ready=ready,
            status=server,
            metrics=metrics,
            passed=verified.returncode == 0,
            verdict=(out / "verify.log").read_text(),
        )

    with ThreadPoolExecutor(4) as pool:
        return {fault: pool.submit(serve, fault) for fault in (None, *FAULTS)}


def test_a_patched_server_wins(winner):
    results = Results.load(winner.folder)
    ((name, comparison),) = results.comparisons().items()
    ratio = comparison.geometric_mean[HEADLINE]
    assert (ratio.method, ratio.verdict) == ("bracketed", "better")
    assert set(results.sides[name].patches.at_work) >= WATCHED


def test_the_log_was_gated_and_replayed_whole_on_both_sides(winner):
    results = Results.load(winner.folder)
    say(results.workloads["own"])
    assert results.workloads["own"].startswith("9 requests of your 3 conversations")
    assert "own prompt 6" in Recording.load(winner.folder).prompt_set.texts
    for name, side in results.sides.items():
        hit_rate = side.values("own", "prefix_cache_hit_rate")
        say(f"{name}: {side.median('own', HEADLINE):.0f} ms, cache hits {hit_rate}")
        assert set(side.values("own", "output_tokens")) == {3 * (40 + 48 + 56)}
        # Turns share their history. A run that found an earlier one's would be above 90%.
        assert 0.4 < min(hit_rate) <= max(hit_rate) < 0.8


def test_the_copy_serves_the_winner_and_passes_the_gate(served):
    found = served[None].result()
    say(found.verdict)
    assert found.passed
    assert set(found.status["at_work"]["patches"]) >= WATCHED
    assert not found.status["dropped"]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_costs_only_its_patch(served, fault):
    found, (patch, cause) = served[fault].result(), FAULTS[fault]
    assert found.passed, found.verdict
    assert WATCHED - set(found.status["at_work"]["patches"]) == {patch}
    (dropped,) = found.status["dropped"]
    assert dropped["patch"] == patch and cause in dropped["cause"]
    assert patch in found.ready.partition("kernels:")[0]
    lines = found.metrics.splitlines()
    assert any("dropped" in line and f'"{patch}"' in line for line in lines)
