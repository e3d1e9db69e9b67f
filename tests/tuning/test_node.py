"""The node trial, with planted exchanges in a process for each rank."""

import json
import re

import pynvml
import pytest

from glmpatch.cli import main
from glmpatch.host import gpus, links
from glmpatch.host.links import Links
from glmpatch.ops import OPS
from glmpatch.plan import stalls
from glmpatch.plan.shape import GLM_5_2_RANK
from glmpatch.plan.store import read_plan
from glmpatch.serving.planning import plan_for_command
from glmpatch.tuning import startup, tuner
from glmpatch.tuning.tuner import Job, tune
from support import planted_trials
from support.configuring import resolved
from support.processes import eventually, is_alive

GOOD, RANKS, OP = {"us": 50}, 3, "all_reduce"
read_links = links.links.__wrapped__


@pytest.fixture
def node(bench, monkeypatch):
    def plant(present=RANKS, driver="580.1", pairs=3):
        monkeypatch.setattr(gpus, "visible_gpus", lambda: planted_trials.visible_gpus() * present)
        monkeypatch.setattr(links, "links", lambda: Links(driver, present, pairs))

    plant()
    bench.plant(all_reduce=[GOOD], moe=[GOOD])
    return plant


@pytest.fixture
def model(tmp_path, node, monkeypatch):
    monkeypatch.setenv("GLMPATCH_ENABLE", OP)
    monkeypatch.setenv("GLMPATCH_DISABLE", ",".join(set(OPS) - {"moe", OP}))
    (tmp_path / "config.json").write_text(json.dumps(GLM_5_2_RANK.unsharded(RANKS).to_config()))
    return tmp_path


def tuned(bench, *ops, **options):
    case = "Planted GPU", GLM_5_2_RANK, "fp8", ops or [OP], [bench.plan]
    return tune(Job(*case, world_size=RANKS, **options))


def started(model):
    """The configs at one token of each op that a server's ranks would find."""
    plan = plan_for_command(resolved(model, ["-tp", str(RANKS)]))
    return {op: entry.config_for(1) for op, entry in plan.items()}


def trials(bench):
    return len(bench.calls("rank")) / RANKS


def test_every_rank_is_tried_and_the_slowest_counts(bench, node):
    slow_on_one, even = {"us": 90, "rank": 2}, {"us": 70}
    bench.plant(all_reduce=[slow_on_one, even], moe=[GOOD])
    entries = tuned(bench, OP, "moe", tokens=(1,))
    assert [(row.config, row.glmpatch_us) for row in entries[OP].rows] == [(even, 70)]
    assert (entries[OP].key.world_size, entries["moe"].key.world_size) == (RANKS, 1)
    assert [call[-1] for call in bench.calls("boot")] == [["moe"]] + [[OP]] * RANKS
    ranks, sizes, ports = map(set, zip(*bench.calls("rank"), strict=True))
    assert (ranks, sizes, len(ports)) == ({"0", "1", "2"}, {"3"}, 1)
    assert bench.calls("layers")[-1] == [1, {"moe": GOOD, OP: even}]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("wrong", r"was wrong \(error 0.5"),
        ("nan", r"was wrong \(error nan"),
        ("raise", "raised RuntimeError: planted on rank 1"),
        ("crash", r"crashed \(Segmentation fault\) on rank 1"),
        ("hang", "hung for 2 s on rank 1"),
    ],
)
def test_one_failure_on_one_rank_keeps_the_op_stock_at_every_size(
    bench, node, monkeypatch, fault, reason
):
    monkeypatch.setattr(tuner, "_HANG_S", 2)
    bench.plant(all_reduce=[GOOD, {"us": 60, "fault": fault, "rank": 1, "only": 8}])
    rows = tuned(bench)[OP].rows
    assert [row.config for row in rows] == [None] * len(OPS[OP].tokens)
    assert all(re.search(f"a step of 8 tokens {reason}", row.reason) for row in rows), rows
    for pid, *_ in bench.calls("boot"):
        eventually(lambda pid=pid: not is_alive(pid))
    # A second try that passes would not rule out a race.
    bench.plant(all_reduce=[GOOD])
    assert tuned(bench)[OP].rows == rows and trials(bench) == 1
    assert tuned(bench, force=True)[OP].config_for(8) == GOOD


def test_one_slow_rank_keeps_the_op_stock(bench, node):
    bench.plant(all_reduce=[{"us": 200, "rank": 2}])
    assert all("0.500x stock's speed" in row.reason for row in tuned(bench)[OP].rows)


def test_a_crash_in_whole_layers_keeps_the_op_stock(bench, node):
    bench.plant(all_reduce=[GOOD], in_layers="crash")
    entry = tuned(bench)[OP]
    assert not entry.unsettled
    assert all(row.config is None and "crashed" in row.reason for row in entry.rows)


@pytest.mark.parametrize(
    ("machine", "cause"),
    [
        ({"present": 1}, "needs 3 GPUs, and CUDA shows 1"),
        ({"pairs": 1}, "NVML shows 3 GPUs with 1 pairs on NVLink"),
    ],
)
def test_without_the_node_only_the_other_ops_are_tuned(bench, node, model, capsys, machine, cause):
    node(**machine)
    assert started(model) == {"moe": GOOD} and not trials(bench)
    assert cause in capsys.readouterr().err
    node()
    assert started(model) == {"moe": GOOD, OP: GOOD}


def test_no_start_and_no_plain_tune_tries_an_exchange_unasked(bench, model, monkeypatch):
    monkeypatch.delenv("GLMPATCH_ENABLE")
    assert started(model) == {"moe": GOOD}
    assert main(["tune", "--model", str(model)]) == 0 and not trials(bench)


def test_a_trial_holds_for_one_driver_and_topology(bench, node, model, capsys):
    assert started(model) == started(model) and trials(bench) == 1
    node(driver="590.2")
    assert started(model)[OP] == GOOD and trials(bench) == 2
    assert "driver was 580.1" in capsys.readouterr().err
    node(present=4, driver="590.2", pairs=6)
    assert started(model)[OP] == GOOD and trials(bench) == 3
    assert [call[-1] for call in bench.calls("boot")].count(["moe"]) == 1


def test_starts_bound_a_trial_that_never_ends_and_soon_stop_trying(bench, model, monkeypatch):
    tuned(bench, "moe")
    bench.plant(boot="hang")
    monkeypatch.setattr(startup, "NODE_LIMIT_S", 0.2)
    for attempts in (1, 2, 3, 3):
        assert started(model) == {"moe": GOOD, OP: None}
        assert read_plan(bench.plan)[-1].attempts == attempts
    bench.plant(all_reduce=[GOOD])
    assert main(["tune", "--model", str(model), "--ops", OP]) == 0
    assert started(model)[OP] == GOOD


def test_only_the_users_tuning_ends_a_stall_and_it_measures_anew(bench, model):
    started(model)
    stalls.record(OP, 0, 2)
    started(model)
    assert stalls.objection(OP) and trials(bench) == 1
    command = ["tune", "--model", str(model), "--ops", OP]
    assert main([*command, "--tokens", "4"]) == 0 and stalls.objection(OP)
    bench.plant(all_reduce=[GOOD], wrong=[GOOD])
    assert main(command) == 0 and not stalls.objection(OP)
    assert started(model)[OP] is None


def test_links_are_counted_by_pair(monkeypatch):
    def status(first, second, _kind):
        return pynvml.NVML_P2P_STATUS_OK + (first // 2 != second // 2)

    answers = {"Init": None, "Shutdown": None, "DeviceGetCount": 4, "SystemGetDriverVersion": "1"}
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", lambda answer=answer: answer)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", int)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetP2PStatus", status)
    assert read_links() == Links("1", 4, 2) and not read_links().all_joined
    assert Links("1", 8, 28).all_joined and not Links("1", 1, 0).all_joined
