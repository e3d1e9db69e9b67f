import json
import os
import subprocess
import sys

import pytest

from glmpatch.cli import main
from glmpatch.errors import GlmpatchError
from glmpatch.ops import OPS
from glmpatch.ops.setup import lookup
from glmpatch.plan import NoEntry
from glmpatch.plan.shape import GLM_5_2_RANK
from glmpatch.tuning import tuner
from glmpatch.tuning.tuner import Job, tune
from support.processes import eventually, is_alive

GOOD = {"us": 50}
TUNE = [sys.executable, "-c", "from support.planted_trials import main; main()", "tune"]


def tune_moe(bench, tokens=(1,), **options):
    job = Job("Planted GPU", GLM_5_2_RANK, "fp8", ["moe"], [bench.plan], tokens, **options)
    return tune(job)["moe"].rows


def test_the_fastest_right_config_wins_and_is_timed_in_turn_with_stock(bench):
    bench.plant(moe=[{"us": 80}, {"us": 10, "fault": "wrong"}, GOOD])
    (row,) = tune_moe(bench)
    assert (row.config, row.stock_us, row.glmpatch_us, row.error) == (GOOD, 100, 50, 0.001)
    assert [config for *_, config in bench.calls("time")[-6:]] == [None, GOOD] * 3
    assert lookup("moe", "Planted GPU", GLM_5_2_RANK, None).rows == (row,)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"us": 10, "fault": "wrong"}, "was wrong (error 0.5"),
        ({"us": 10, "fault": "nan"}, "was wrong (error nan"),
        ({"us": 10, "fault": "raise"}, "raised RuntimeError: planted"),
        ({"us": 10, "fault": "crash"}, "crashed (Segmentation fault)"),
        ({"us": 98}, "1.020x stock's speed"),
        ({"us": 0}, "a time of 0.0"),
    ],
)
def test_a_bad_kernel_stays_stock_with_the_reason(bench, config, reason):
    bench.plant(moe=[config])
    (row,) = tune_moe(bench)
    assert row.config is None
    assert reason in row.reason


def test_a_hung_kernel_is_ended_with_its_children(bench, monkeypatch):
    monkeypatch.setattr(tuner, "_HANG_S", 2)
    bench.plant(moe=[{"us": 10, "fault": "hang with a compiler", "only": 1}])
    hung, fine = tune_moe(bench, (1, 2))
    assert hung.config is None
    assert "hung for 2 s" in hung.reason
    assert fine.config is not None
    for pid, *_ in bench.calls("boot") + bench.calls("compiler"):
        eventually(lambda pid=pid: not is_alive(pid))


@pytest.mark.parametrize(("fault", "boots"), [("raise", 1), ("poison", 2), ("crash", 2)])
def test_the_child_restarts_only_when_it_is_broken(bench, fault, boots):
    bench.plant(moe=[{"us": 10, "fault": fault}, GOOD])
    assert tune_moe(bench)[0].config == GOOD
    assert len(bench.calls("boot")) == boots


def test_a_kernel_that_always_crashes_is_given_up(bench):
    bench.plant(moe=[{"us": us, "fault": "crash"} for us in range(1, 9)])
    rows = tune_moe(bench, range(1, 7))
    assert all(row.config is None and "crashed" in row.reason for row in rows)
    assert len(bench.calls("boot")) == 4


def test_a_crash_while_compiling_ahead_costs_no_candidate(bench):
    bench.plant(moe=[GOOD], prepare="crash")
    assert tune_moe(bench)[0].config == GOOD


def test_one_bad_size_costs_a_layout_all_sizes(bench):
    bench.plant(moe=[{"us": 10, "fault": "wrong", "only": 512}], owns_layout=True)
    small, large = tune_moe(bench, (1, 512))
    assert small.config is large.config is None
    assert "no config works at 512" in small.reason


@pytest.mark.parametrize("fault", ["raise", "crash", "poison"])
def test_a_failure_is_no_verdict_and_only_it_is_tried_again(bench, monkeypatch, fault):
    monkeypatch.setenv("PLANTED_AT_moe_2", fault)
    fine, failed = tune_moe(bench, (1, 2))
    assert not fine.unsettled and failed.unsettled and failed.config is None
    monkeypatch.delenv("PLANTED_AT_moe_2")
    before = len(bench.calls("error"))
    assert [(row.config, row.unsettled) for row in tune_moe(bench, (1, 2))] == [(GOOD, False)] * 2
    assert {tokens for _, tokens, _ in bench.calls("error")[before:]} == {2}


@pytest.mark.parametrize("config", [{"us": 10, "fault": "wrong"}, {"us": 200}])
def test_a_wrong_or_slow_kernel_is_a_verdict(bench, config):
    bench.plant(moe=[config])
    assert tune_moe(bench) == tune_moe(bench)
    assert len(bench.calls("boot")) == 1


def test_a_search_that_was_cut_short_before_its_winner_is_no_verdict(bench, monkeypatch):
    bench.plant(moe=[{"us": 200}, GOOD])
    with monkeypatch.context() as hurried:
        hurried.setattr("glmpatch.tuning.search._SEARCH_SHARE", 0)
        assert tune_moe(bench)[0].unsettled
    assert tune_moe(bench)[0].config == GOOD


def test_a_retry_keeps_the_configs_that_were_chosen_before(bench, monkeypatch):
    monkeypatch.setenv("PLANTED_AT_moe_2", "raise")
    tune_moe(bench, (1, 2))
    tuner.log_of(bench.plan).unlink()  # as when the plan came in a bundle
    monkeypatch.delenv("PLANTED_AT_moe_2")
    bench.plant(moe=[{"us": 80}])
    assert [row.config for row in tune_moe(bench, (1, 2))] == [GOOD, {"us": 80}]


def test_the_log_and_the_trials_output_stay_beside_the_plan(bench):
    tune_moe(bench)
    log = tuner.log_of(bench.plan)
    assert log.parent == bench.plan.parent and len(log.read_text().splitlines()) == 2
    assert "planted trials are booting" in log.with_name(f"{log.name}.out").read_text()


def test_an_op_with_no_trial_stays_stock(bench):
    bench.plant()
    assert "does not cover" in tune_moe(bench)[0].reason


def test_a_failed_boot_shows_its_output_and_blames_no_kernel(bench):
    bench.plant(boot="raise")
    with pytest.raises(GlmpatchError, match="planted trials are booting"):
        tune_moe(bench)
    assert not bench.plan.exists()


def test_the_time_limit_ends_a_hang_and_blames_no_kernel(bench):
    bench.plant(moe=[{"us": 10, "fault": "hang"}])
    with pytest.raises(GlmpatchError, match="time limit"):
        tune_moe(bench, time_limit_s=1)
    assert not bench.plan.exists()


def test_late_in_the_search_each_count_gets_only_its_first_right_config(bench, monkeypatch):
    monkeypatch.setattr("glmpatch.tuning.search._SEARCH_SHARE", 0)
    bench.plant(moe=[{"us": 5, "fault": "wrong"}, GOOD, {"us": 10}])
    assert [row.config for row in tune_moe(bench, (1, 2))] == [GOOD, GOOD]


def test_a_killed_run_leaves_no_child_and_resumes(bench):
    with subprocess.Popen(TUNE, env=os.environ | {"PLANTED_AT_sparse_mla_6": "hang"}) as run:
        try:
            eventually(lambda: ["sparse_mla", 6, {"us": 60}] in bench.calls("error"))
        finally:
            run.kill()
    eventually(lambda: not is_alive(bench.calls("boot")[0][0]))
    with bench.plan.with_name("plan.json.journal").open("a") as journal:
        journal.write('{"format": 1, "ke')
    before = len(bench.calls("error"))
    assert main(["tune"]) == 0
    counts = OPS["sparse_mla"].tokens
    checked = [(op, tokens) for op, tokens, _ in bench.calls("error")[before:]]
    assert checked == [("sparse_mla", tokens) for tokens in (*counts[3:], *counts)]


def test_runs_that_start_together_tune_once(bench):
    bench.plant(moe=[{"us": 50, "sleep": 0.03}], sparse_mla=[GOOD])
    runs = [subprocess.Popen(TUNE) for _ in range(3)]
    assert [run.wait(120) for run in runs] == [0, 0, 0]
    assert len(bench.calls("boot")) == 1


def test_the_log_keeps_every_candidate_and_force_ignores_it(bench):
    bench.plant(moe=[{"us": 10, "fault": "nan"}, GOOD])
    log = bench.folder / "new/log.jsonl"
    tune_moe(bench, log=log)
    records = [json.loads(line) for line in log.read_text().splitlines()]
    assert [(r["stage"], r["error"], r["time_us"], r["stock_us"]) for r in records] == [
        ("search", None, None, None),
        ("search", 0.001, 50, None),
        ("confirm", 0.001, 50, 100),
    ]
    tune_moe(bench, log=log, force=True)
    assert len(log.read_text().splitlines()) == 6


def test_a_few_token_counts_never_reach_the_default_plan(bench, capsys):
    assert main(["tune", "--ops", "moe", "--tokens", "6,1"]) == 0
    assert '     6     100.0      50.0   2.00  1.0e-03  {"us": 50}' in capsys.readouterr().out
    with pytest.raises(NoEntry):
        lookup("moe", "Planted GPU", GLM_5_2_RANK, None)


@pytest.mark.parametrize(
    "words", ["--ops mo", "--tokens 0", "--tokens 1,,2", "--tokens 1.5", "--time-limit nan"]
)
def test_bad_options_are_named(words, capsys):
    with pytest.raises(SystemExit):
        main(["tune", *words.split()])
    assert f"argument {words.split()[0]}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--plan .", "is a folder"),
        ("--plan calls/plan.json", "cannot write"),
        ("--plan p --log p", "different files"),
        ("--model nowhere", "config nowhere is missing"),
        ("--tensor-parallel-size 4", "needs --model"),
    ],
)
def test_bad_paths_fail_before_any_trial(bench, monkeypatch, capsys, words, message):
    monkeypatch.chdir(bench.folder)
    assert main(["tune", *words.split()]) == 1
    assert message in capsys.readouterr().err
    assert not bench.calls("boot")


def test_a_plan_that_is_no_regular_file_is_left_alone(bench):
    bench.plan.parent.mkdir(parents=True)
    os.mkfifo(bench.plan)
    with pytest.raises(GlmpatchError, match="a folder or a device"):
        tune_moe(bench)
    assert bench.plan.is_fifo()
