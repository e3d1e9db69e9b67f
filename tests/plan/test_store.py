import json
import os
from dataclasses import replace

import pytest

from glmpatch.errors import GlmpatchError
from glmpatch.ops import OPS
from glmpatch.ops.setup import lookup
from glmpatch.plan import Entry, NoEntry, Row, Shape, store
from glmpatch.plan.entry import Key
from glmpatch.plan.shape import GLM_5_2_RANK as RANK
from support.glm_widths import GLM_WIDTHS

ROWS = (Row(1, {"block": [16, 64]}), Row(6, None, "slower"), Row(96, {"block": [64, 64]}))


def entry(op="moe", **changes):
    return Entry(replace(Key.current(OPS[op], "GPU", RANK, "fp8"), **changes), ROWS)


@pytest.fixture
def plan(tmp_path, monkeypatch):
    path = tmp_path / "plan.json"
    monkeypatch.setenv("GLMPATCH_PLAN", str(path))
    store.write_plan(path, [entry(), entry("sparse_mla")])
    return path


def test_no_shipped_entry_is_older_than_its_kernel():
    keys = [each.key for path in store._SHIPPED.glob("*.json") for each in store.read_plan(path)]
    assert {"moe", "sparse_mla"} <= {key.op for key in keys}
    for key in keys:
        now = Key.current(OPS[key.op], key.gpu, RANK, key.cache_format)
        assert key.same_case(now)
        assert key.source == now.source, f"tune {key.op} again on {key.gpu}, or drop its entry"


def test_a_rank_of_the_real_model_has_the_shape_of_its_stand_in():
    stand_in = GLM_WIDTHS | {"num_attention_heads": 8, "moe_intermediate_size": 256}
    assert Shape.from_config(GLM_WIDTHS, 8) == Shape.from_config(stand_in, 1) == RANK
    assert RANK.to_config() == stand_in


@pytest.mark.parametrize("value", [None, 0, "6144", 6144.0, True])
def test_an_unusable_width_is_named(value):
    with pytest.raises(GlmpatchError, match="hidden_size"):
        Shape.from_config(GLM_WIDTHS | {"hidden_size": value}, 8)


@pytest.mark.parametrize(("tokens", "row"), [(1, 0), (2, 1), (6, 1), (7, 2), (96, 2), (9999, 2)])
def test_a_size_uses_the_next_tuned_count(tokens, row):
    assert entry().config_for(tokens) == ROWS[row].config


def test_an_op_is_keyed_only_by_what_it_uses(plan):
    assert lookup("moe", "GPU", replace(RANK, heads=64), "fp8_ds_mla") == entry()
    assert lookup("sparse_mla", "GPU", replace(RANK, experts=32), "fp8").rows == ROWS
    for case in [
        ("moe", "Other GPU", RANK, None),
        ("moe", "GPU", replace(RANK, experts=32), None),
        ("sparse_mla", "GPU", RANK, "fp8_ds_mla"),
    ]:
        with pytest.raises(NoEntry, match="no plan covers"):
            lookup(*case)


def test_changed_source_makes_an_entry_stale(plan):
    store.write_plan(plan, [entry(source="older")])
    with pytest.raises(NoEntry, match="stale: the kernel's source"):
        lookup("moe", "GPU", RANK, None)


def test_another_ptxas_makes_an_entry_stale(plan):
    store.write_plan(plan, [entry(libraries=entry().key.libraries | {"ptxas": "12.0.1"})])
    with pytest.raises(NoEntry, match=r"stale: ptxas was 12\.0\.1 and is 1"):
        lookup("moe", "GPU", RANK, None)


def test_only_an_op_that_exchanges_data_is_keyed_by_the_world_size():
    alone, collective = OPS["moe"], replace(OPS["moe"], exchanges=True)
    keys = [Key.current(op, "GPU", RANK, None, n) for op in (alone, collective) for n in (4, 8)]
    assert [key.world_size for key in keys] == [1, 1, 4, 8]
    assert not keys[2].same_case(keys[3])


def test_a_plan_of_the_first_release_opens_whole_and_says_why_it_is_stale(plan):
    key = {"op": "moe", "gpu": "GPU", "shape": entry().key.shape, "cache_format": None}
    key |= {"libraries": {"vllm": "0.35.0"}, "source": "0123456789abcdef"}
    row = {"tokens": 1, "config": {"slots": 8}, "reason": ""}
    row |= {"stock_us": 47.5, "glmpatch_us": 22.25, "error": 0.003}
    plan.write_text(json.dumps({"format": 1, "entries": [{"key": key, "rows": [row]}]}))
    assert store.read_plan(plan) == [Entry(Key(**key), (Row(**row),))]
    with pytest.raises(NoEntry, match=r"stale: .*ptxas was not recorded.*source has changed"):
        lookup("moe", "GPU", RANK, None)


def test_a_named_plan_is_the_only_one_read(plan, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    store.write_plan(tmp_path / "glmpatch/plan.json", [entry()])
    plan.unlink()
    with pytest.raises(NoEntry):
        lookup("moe", "GPU", RANK, None)
    monkeypatch.delenv("GLMPATCH_PLAN")
    assert lookup("moe", "GPU", RANK, None) == entry()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_plan_saved_by_an_editor_is_read(plan, encoding):
    plan.write_text(plan.read_text(), encoding=encoding, newline="\r\n")
    assert lookup("moe", "GPU", RANK, None) == entry()


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:200],
        lambda text: "",
        lambda text: "[]",
        lambda text: "[" * 100_000,
        lambda text: text.replace('"format": 1', '"format": 2'),
        lambda text: text.replace('"tokens": 6', '"tokens": 600'),
        lambda text: text.replace('"tokens": 6', '"tokens": "six"'),
        lambda text: text.replace('"config": null', '"config": 3'),
        lambda text: text.replace('"source"', '"sauce"'),
        lambda text: json.dumps({"format": 1, "entries": [{"key": {}, "rows": []}]}),
    ],
)
def test_a_damaged_plan_is_named(plan, damage):
    plan.write_text(damage(plan.read_text()))
    with pytest.raises(NoEntry, match=r"plan\.json (is damaged|does not hold a JSON object)"):
        lookup("moe", "GPU", RANK, None)


def test_a_failed_write_leaves_the_old_plan(plan):
    with pytest.raises(TypeError):
        store.write_plan(plan, [Entry(entry().key, (Row(1, {"block": object()}),))])
    assert len(store.read_plan(plan)) == 2
    assert os.listdir(plan.parent) == [plan.name]


def test_a_figure_that_could_not_be_written_again_is_damage(plan):
    plan.write_text(plan.read_text().replace('"error": null', '"error": NaN', 1))
    with pytest.raises(store.DamagedPlanError, match="holds NaN"):
        store.read_plan(plan)
