"""What the launcher passes down to the tuner. tests/tuning has the tuning itself."""

from dataclasses import replace

import pytest

from glmpatch.errors import GlmpatchError
from glmpatch.plan.store import plan_paths, read_plan
from glmpatch.serving import planning
from glmpatch.tuning import startup
from support.configuring import resolved
from support.glm_widths import GLM_WIDTHS
from support.launching import write_model


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path, **GLM_WIDTHS)


def test_the_tuner_gets_the_parsed_command(model, monkeypatch):
    asked = []
    monkeypatch.setattr(startup, "entries_for", lambda *arguments: asked.append(arguments))
    words = "-ac.backend=FLASHMLA_SPARSE --moe-runner-backend Flashinfer-Cutlass -tp 4"
    planning.plan_for_command(resolved(model, [*words.split(), "--hf-overrides.a=1"]))
    ((setup, ops, *_),) = asked
    assert setup.backends == {"attention": "flashmla_sparse", "moe": "flashinfer_cutlass"}
    assert (setup.tensor_parallel_size, setup.kv_cache_dtype, setup.config["a"]) == (4, "fp8", 1)
    assert "sparse_mla" not in ops
    assert not planning.plan_for_command(resolved(model, "-dcp 8")) and len(asked) == 1


def test_expert_parallelism_tunes_the_other_ops_as_without_it(model, monkeypatch):
    asked = []
    monkeypatch.setattr(startup, "entries_for", lambda *arguments: asked.append(arguments))
    for words in ("", "-ep --moe-backend flashinfer_moe_ep_cutedsl"):
        planning.plan_for_command(resolved(model, words))
    (plain, every_op, *_), (setup, ops, *_) = asked
    assert setup == plain and set(every_op) ^ set(ops) == {"moe"}


def test_a_required_op_that_the_plan_leaves_to_stock_ends_the_start_early(model, monkeypatch):
    monkeypatch.delenv("GLMPATCH_PLAN", raising=False)
    entries = {entry.key.op: entry for entry in read_plan(plan_paths()[-1])}
    rows = tuple(replace(row, config=None, reason="too slow") for row in entries["indexer"].rows)
    plan = {"moe": entries["moe"], "indexer": replace(entries["indexer"], rows=rows)}
    monkeypatch.setattr(startup, "entries_for", lambda *_: plan)
    assert planning.plan_for_command(resolved(model, GLMPATCH_REQUIRE="moe draft_graph")) == plan
    for op, cause in (("indexer", "too slow"), ("sparse_mla", "it has no plan")):
        with pytest.raises(GlmpatchError, match=f"names {op}, which will not run: .*{cause}"):
            planning.plan_for_command(resolved(model, GLMPATCH_REQUIRE=f"moe,{op}"))
