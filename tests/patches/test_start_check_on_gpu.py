"""The check on the node passes sound patches, and finds a fault in each. Engines take 10 GiB."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from glmpatch.host.gpus import is_blackwell, visible_gpus
from support import gpu_serving, mini_at_tp8
from support.eight_ranks import RANKS, eight_ranks, needs_eight_ranks

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(gpu_serving.START_TIMEOUT_S)]

DRAFTS = {"draft_rows"} if is_blackwell() else {"draft_rows", "draft_graph"}
CHECKED = {
    "default": {*DRAFTS, "padding", "prompt_graph", "step_graph"},
    "eager": {*DRAFTS, "padding"},
    "small": {"padding", "prompt_graph"},
}
WITHDRAWN = {
    "stale_settings": "step_graph",
    "stale_metadata": "prompt_graph",
    "early_padding": "padding",
}
CAPTURED = {"shifted_rows": "draft_rows", "stale_map": "draft_graph"}


@pytest.fixture(scope="module")
def starts(tmp_path_factory):
    out = gpu_serving.output_folder(tmp_path_factory, "start_check")

    def start(name, folder):
        words = [name] if name in CHECKED else ["default", name]
        with (out / f"{name}.log").open("wb") as log:
            command = [sys.executable, "-m", "support.checked_start", folder, *words]
            subprocess.run(command, stdout=log, stderr=log, check=True)
        error, status = json.loads((folder / "found.json").read_bytes())
        failed = {patch: each["failed"] for patch, each in status.items() if each.get("failed")}
        gpu_serving.say(f"{name}: {error or failed}, {status['start_check']['notes']}")
        return error, failed, status["start_check"]["notes"]

    with ThreadPoolExecutor(visible_gpus()[0].free_bytes // (11 * 2**30)) as pool:
        names = (*CHECKED, *WITHDRAWN, *CAPTURED)
        return {name: pool.submit(start, name, tmp_path_factory.mktemp(name)) for name in names}


@pytest.mark.parametrize("setup", CHECKED)
def test_sound_patches_pass(starts, setup):
    error, failed, figures = starts[setup].result()
    assert (error, failed, set(figures)) == (None, {}, CHECKED[setup])
    if setup == "default":
        assert all(figures[patch]["launches"] for patch in WITHDRAWN.values())


@pytest.mark.parametrize("fault", WITHDRAWN)
def test_the_patch_at_fault_is_withdrawn_alone(starts, fault):
    error, failed, figures = starts[fault].result()
    assert (error, list(failed), set(figures)) == (None, [WITHDRAWN[fault]], CHECKED["default"])
    assert "differs from stock" in failed[WITHDRAWN[fault]]


@pytest.mark.parametrize("fault", [fault for fault in CAPTURED if CAPTURED[fault] in DRAFTS])
def test_a_fault_inside_vllms_graphs_ends_the_start(starts, fault):
    error, _, _ = starts[fault].result()
    assert "the drafts" in error
    assert f"GLMPATCH_DISABLE={CAPTURED[fault]}" in error


@needs_eight_ranks
def test_eight_ranks_pass_alike(tmp_path_factory):
    model = gpu_serving.checkpoint(tmp_path_factory, "mini")
    out = gpu_serving.output_folder(tmp_path_factory, "start_check")
    # On one GPU a step takes seconds, and so does each graph.
    args = [*mini_at_tp8.ARGS, "--spec-tokens=3", "--max-num-seqs=8"]
    with eight_ranks(model, out, "eight", {"GLMPATCH": "on"}, args) as server:
        assert not server.dropped
        workers = [each["patches"] for each in server.receipts() if each["role"] == "worker"]
        gpu_serving.say(f"{server.phases}: {workers[0]['start_check']['notes']}")
    assert len(workers) == RANKS
    for figures in (each["start_check"]["notes"] for each in workers):
        assert set(figures) == CHECKED["default"]
        assert all(figures[patch]["launches"] for patch in WITHDRAWN.values())
