from dataclasses import replace

import pytest

from glmpatch.ops import OPS
from glmpatch.plan.shape import GLM_5_2_RANK
from glmpatch.tuning.tuner import Job, tune

GOOD = {"us": 50}


def tuned(bench, *ops, **options):
    return tune(Job("Planted GPU", GLM_5_2_RANK, "fp8", ops, [bench.plan], (1, 4), **options))


@pytest.mark.parametrize(("saves", "kept"), [(20, True), (1, False), (-30, False)])
def test_an_op_that_wins_alone_is_kept_only_if_whole_layers_gain(bench, saves, kept):
    config = {"us": 50, "saves": saves}
    bench.plant(o_proj=[config], moe=[GOOD])
    row, _ = tuned(bench, "o_proj", "moe")["o_proj"].rows
    assert (row.stock_us, row.glmpatch_us) == (100, 50)
    assert (row.layers_us, row.layers_without_us) == (950 - saves, 950)
    assert row.config == (config if kept else None) and not row.unsettled
    assert kept or "wins alone, but a whole layer takes" in row.reason
    in_turn = [[1, {"moe": GOOD}], [1, {"moe": GOOD, "o_proj": config}]] * 3
    assert bench.calls("layers")[:6] == in_turn


def test_it_meets_the_ops_that_were_tuned_earlier(bench):
    bench.plant(o_proj=[GOOD], moe=[GOOD], sparse_mla=[{"us": 200}])
    tuned(bench, "moe", "sparse_mla")
    assert not bench.calls("layers")
    tuned(bench, "o_proj")
    assert bench.calls("layers")[0] == [1, {"moe": GOOD}]


@pytest.mark.parametrize("fault", ["raise", "crash"])
def test_a_failure_of_the_layers_keeps_the_op_out_until_they_run(bench, fault):
    bench.plant(o_proj=[GOOD], in_layers=fault)
    rows = tuned(bench, "o_proj")["o_proj"].rows
    assert all(row.config is None and row.unsettled for row in rows)
    assert len(bench.calls("boot")) == 1
    bench.plant(o_proj=[GOOD])
    assert [row.config for row in tuned(bench, "o_proj")["o_proj"].rows] == [GOOD, GOOD]


def test_an_op_that_supersedes_another_must_beat_layers_that_have_it(bench, monkeypatch):
    monkeypatch.setitem(OPS, "indexer", replace(OPS["indexer"], supersedes=("sparse_mla",)))
    bench.plant(indexer=[{"us": 70, "saves": -20}], sparse_mla=[GOOD])
    entries = tuned(bench, "indexer", "sparse_mla")
    assert (entries["indexer"].config_for(1), entries["sparse_mla"].config_for(1)) == (None, GOOD)


def test_an_op_whose_trial_times_the_superseded_one_needs_no_layers(bench, monkeypatch):
    op = replace(OPS["indexer"], supersedes=("sparse_mla",), times_superseded=True)
    monkeypatch.setitem(OPS, "indexer", op)
    bench.plant(indexer=[config := {"us": 70, "saves": -20}], sparse_mla=[GOOD])
    assert tuned(bench, "indexer", "sparse_mla")["indexer"].config_for(1) == config


def test_whole_layers_choose_among_the_right_configs(bench):
    alone, in_layers = {"us": 50, "saves": 10}, {"us": 60, "saves": 30}
    bench.plant(o_proj=[alone, {"us": 1, "saves": 99, "fault": "wrong"}, in_layers])
    row, _ = tuned(bench, "o_proj")["o_proj"].rows
    assert (row.config, row.glmpatch_us, row.layers_us) == (in_layers, 60, 970)


@pytest.mark.parametrize("right", [True, False])
def test_the_best_changes_in_layers_are_combined_and_checked(bench, right):
    base = {"us": 50, "saves": 10, "a_saves": 0, "b_saves": 0}
    both = base | {"a_saves": 5, "b_saves": 7}
    changes = [base | {name: both[name]} for name in ("a_saves", "b_saves")]
    bench.plant(o_proj=[base, *changes], wrong=[] if right else [both])
    row, _ = tuned(bench, "o_proj")["o_proj"].rows
    assert (row.config, row.layers_us) == ((both, 978) if right else (changes[1], 983))
