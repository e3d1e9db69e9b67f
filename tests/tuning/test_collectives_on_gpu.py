"""The ops that span ranks, with wrong, slow and stalled peers: two ranks of 40 GiB on one GPU.

`support.two_ranks` plays the cases. Virtual machines have gone down under their twins for the CPU.
"""

import json
import math
import os
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from glmpatch.host.ports import LOOPBACK, free_port
from glmpatch.host.process_group import process_group
from glmpatch.plan import stalls
from glmpatch.tuning.case import first_gpu
from glmpatch_kernels.checking import TOLERANCE
from support import gpu_serving, shared_gpu

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(os.geteuid() != 0, reason="each rank's own /dev/shm needs root"),
]
LIMIT_S = 480


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    folder, out = tmp_path_factory.mktemp("seen"), gpu_serving.output_folder(tmp_path_factory, "tp")
    command = [shared_gpu.posing_python(folder), "-m", "support.two_ranks", str(folder)]
    command.append(first_gpu().default_cache_format)
    shared = os.environ | {
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": "2",
        "GLMPATCH": "off",
        # The records of stalls stay out of the user's cache, but vLLM's compiled kernels do not.
        "XDG_CACHE_HOME": str(folder),
        "VLLM_CACHE_ROOT": os.environ.get("VLLM_CACHE_ROOT", os.path.expanduser("~/.cache/vllm")),
    }
    logs, processes = [out / f"rank{rank}.log" for rank in range(2)], []
    with ExitStack() as stack:
        for rank, log in enumerate(logs):
            own = {"RANK": str(rank), "GLMPATCH_PLAN": str(folder / f"plan{rank}")}
            output = stack.enter_context(log.open("wb"))
            group = process_group(command, shared | own, grace_s=1, output=output)
            processes.append(stack.enter_context(group))
        exit_code = processes[0].wait(LIMIT_S)
    texts = [log.read_text(errors="replace") for log in logs]
    return SimpleNamespace(folder=folder, exit_code=exit_code, logs=texts)


def seen(played, case):
    """By each rank."""
    paths = [played.folder / f"{rank}-{case}.json" for rank in range(2)]
    if not all(path.exists() for path in paths):
        ends = "\n\n".join(log[-3000:] for log in played.logs)
        pytest.fail(f"The ranks did not finish this case:\n{ends}", pytrace=False)
    return [json.loads(path.read_text()) for path in paths]


def test_one_rank_declines(played):
    for declined in seen(played, "alone"):
        for op in ("all_reduce", "split", "direct_split", "borrowed_weights"):
            assert "--tensor-parallel-size 1" in declined[op][0]


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("no plan", "on rank 1, no plan covers"),
        ("no memory", "on rank 1, its start-up check raised ZeroDivisionError"),
        ("wrong", "on rank 1, the sum of 1 tokens differs from FP32"),
    ],
)
def test_a_fault_on_one_rank_leaves_the_op_stock_on_both(played, fault, said):
    for receipt in seen(played, fault):
        assert said in receipt["declined"][0]
        assert not receipt["launches"] and not receipt["chosen"]


def test_small_all_reduces_are_ours_and_agree_with_stocks(played):
    first, second = seen(played, "small all-reduces")
    assert first["bits"] == second["bits"]
    for rank in (first, second):
        assert not rank["receipt"]["declined"] and rank["share_buffers"]
        assert rank["receipt"]["launches"] == {"all_reduce_norm": 3}
        assert all(error < TOLERANCE for error in rank["errors"])


@pytest.mark.parametrize("case", ["trial of stock", "trial right"])
def test_the_trial_passes_a_right_all_reduce(played, case):
    assert all(error <= TOLERANCE for error in seen(played, case))


@pytest.mark.parametrize(
    ("case", "min_error"),
    [("trial wrong", 0.05), ("trial ranks differ", math.inf), ("trial once", math.inf)],
)
def test_the_trial_demands_fp32s_values_and_the_same_bits_always(played, case, min_error):
    assert max(seen(played, case)) >= min_error


def test_a_slow_rank_is_waited_for_and_leaves_no_record(played):
    first, second = seen(played, "slow")
    assert "rank 0 waited for rank 1" in second["noticed"]
    assert first["bits"] == second["bits"] and first["left"] is second["left"] is None


def test_a_stalled_rank_ends_its_peer_and_is_recorded(played, monkeypatch):
    assert "all_reduce: rank 0 has waited 1 s for rank 1" in played.logs[0]
    assert played.exit_code == 1
    monkeypatch.setenv("XDG_CACHE_HOME", str(played.folder))
    assert "rank 0 waited for rank 1" in stalls.objection("all_reduce")


def test_the_start_after_a_stall_is_stock(played):
    for receipt in seen(played, "after a stall"):
        assert "stopped while rank 0 waited for rank 1; `glmpatch tune" in receipt["declined"][0]
        assert not receipt["launches"]
