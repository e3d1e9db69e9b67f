"""Every row of the tables in docs/support.md, against the launcher and the doctor."""

import re
from pathlib import Path

import pytest

from glmpatch.checkpoint import configs, generated
from glmpatch.checkpoint.config_reader import read_config
from glmpatch.checkpoint.findings import Finding
from glmpatch.checkpoint.schema import has_indexer
from glmpatch.ops import OPS
from glmpatch.patches import PATCHES
from glmpatch.scheduling.records import SCHEDULER_PATCHES
from glmpatch.serving import memory
from glmpatch.serving.arguments import preview_command
from glmpatch.serving.doctor.checks import examine_model
from glmpatch.serving.doctor.machine import node_gpus
from glmpatch.serving.flags import value_of
from glmpatch.serving.obstacles import switched_off

PAGE = (Path(__file__).parents[1] / "docs/support.md").read_text()
SHARDED = (
    "num_attention_heads num_key_value_heads intermediate_size moe_intermediate_size vocab_size"
)
# How each model's published config differs from GLM-5.2's. None removes a key.
BEFORE_5_2 = {
    "max_position_embeddings": 202_752,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1_000_000},
} | dict.fromkeys(["index_topk_freq", "index_skip_topk_offset", "index_share_for_mtp_iteration"])
MODELS = {
    "GLM-5.2": ("nvidia", {}),
    "GLM-5.3": ("nvidia", {}),
    "GLM-5.1": ("nvidia", BEFORE_5_2 | {"indexer_types": ["full"] * 78}),
    "GLM-5": ("mapika", BEFORE_5_2 | {"indexer_types": None, "mlp_layer_types": None}),
}


def table(heading):
    section = PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    rows = [line.replace("`", "").split("|")[1:-1] for line in re.findall(r"(?m)^\|.*", section)]
    assert len(rows) > 2
    return [pytest.param([cell.strip() for cell in row], id=row[0].strip()) for row in rows[2:]]


def number(text):
    return int(text.replace(",", ""))


def start(folder, gpu, arguments="", layout="nvidia", changes=None):
    """The launcher's command for the whole model, and the patches that it switches off."""
    config = configs.model_config("rank", layout=layout)
    config |= {key: 8 * config[key] for key in SHARDED.split()} | (changes or {})
    generated.write_folder(folder, {k: v for k, v in config.items() if v is not None})
    command = preview_command(folder, arguments.split(), gpus := node_gpus(gpu))
    return command, set(switched_off(command, [patch.name for patch in PATCHES], gpus, {}))


def assert_starts(folder, command, gpu):
    found = list(examine_model(folder, node_gpus(gpu), command.flags))
    assert not [line for line in found if isinstance(line, Finding)]
    assert any(line.startswith("memory: ") for line in found)


@pytest.fixture(autouse=True)
def small_tokenizer(monkeypatch):
    """One with all 154,880 words takes a second to write, and no check here reads its words."""
    write = generated.tokenizer.write_tokenizer
    monkeypatch.setattr(generated.tokenizer, "write_tokenizer", lambda to, _: write(to, 512))


@pytest.mark.parametrize("gpu", ["b200", "b300", "h200"])
@pytest.mark.parametrize("row", table("Models"))
def test_a_model_starts_with_every_patch(row, gpu, tmp_path):
    name, context, indexers, _ = row
    command, off = start(tmp_path, gpu, "--max-num-seqs 128", *MODELS[name])
    assert_starts(tmp_path, command, gpu)
    assert not off
    assert int(value_of(command.flags, "--max-model-len")) == min(number(context), 1_000_000)
    config = read_config(tmp_path)
    assert sum(has_indexer(config, layer) for layer in range(78)) == int(indexers)


@pytest.mark.parametrize("gpu", ["b200", "h200"])
@pytest.mark.parametrize("layout", configs.LAYOUTS)
def test_a_public_layout_starts_with_every_op(layout, gpu, tmp_path):
    assert f"`{layout}`" in PAGE
    command, off = start(tmp_path, gpu, "--max-num-seqs 128", layout)
    assert_starts(tmp_path, command, gpu)
    assert not off & set(OPS)


def test_another_format_keeps_all_but_the_experts(tmp_path):
    _, off = start(tmp_path, "b300", changes={"quantization_config": {"quant_method": "fp8"}})
    assert off & set(OPS) == {"moe"}


@pytest.mark.parametrize("row", table("GPUs"))
def test_a_gpus_recipe_fits(row, tmp_path):
    gpu, arguments, context, cache, _ = row
    command, off = start(tmp_path, gpu := gpu.lower(), arguments)
    assert_starts(tmp_path, command, gpu)
    assert not off and not command.notes
    plan = memory.plan_memory(read_config(tmp_path), node_gpus(gpu)[0], command.flags)
    assert plan.context == number(context)
    assert plan.cache_tokens(plan.context) == pytest.approx(number(cache), rel=0.05)


@pytest.mark.parametrize("gpu", ["b200", "h200"])
@pytest.mark.parametrize("row", table("Parallelism"))
def test_which_patches_a_parallelism_leaves_on(row, gpu, tmp_path):
    arguments, stock, draft_graph, scheduler = row
    _, off = start(tmp_path, gpu, arguments)
    assert off & set(OPS) == {"all": set(OPS), "none": set()}.get(stock, set(stock.split(", ")))
    assert ("draft_graph" in off) == (draft_graph == "no")
    assert {patch.name in off for patch in SCHEDULER_PATCHES} == {scheduler == "no"}
