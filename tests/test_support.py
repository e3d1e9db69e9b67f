"""Every row of the tables in docs/support.md, against the launcher and the doctor."""

import re
from pathlib import Path

import pytest

from glmpatch.checkpoint import configs, generated
from glmpatch.checkpoint.config_reader import read_config
from glmpatch.checkpoint.findings import Finding
from glmpatch.checkpoint.presets import PRESETS
from glmpatch.ops import OPS
from glmpatch.patches import PATCHES
from glmpatch.patches.scheduler import SCHEDULER_PATCHES
from glmpatch.serving import memory
from glmpatch.serving.arguments import preview_command
from glmpatch.serving.doctor.checks import examine_model
from glmpatch.serving.doctor.machine import node_gpus
from glmpatch.serving.draft_lengths import with_draft_lengths
from glmpatch.serving.flags import value_of
from glmpatch.serving.obstacles import switched_off
from glmpatch.serving.speculation import draft_tokens

PAGE = (Path(__file__).parents[1] / "docs/support.md").read_text()


def table(heading):
    section = PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    rows = [line.replace("`", "").split("|")[1:-1] for line in re.findall(r"(?m)^\|.*", section)]
    assert len(rows) > 2
    return [[cell.strip() for cell in row] for row in rows[2:]]


def number(text):
    return int(text.replace(",", ""))


def start(folder, gpu, arguments="", config=None):
    """The launcher's command for the whole model, and the patches that it switches off."""
    generated.write_folder(folder, config or configs.model_config("full"))
    command = preview_command(folder, arguments.split(), gpus := node_gpus(gpu))
    command = with_draft_lengths(command, gpus, {})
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
@pytest.mark.parametrize("preset", PRESETS, ids=lambda preset: preset.hub_id)
def test_a_public_checkpoint_starts_with_every_op(preset, gpu, tmp_path):
    ((_, context, stock, _),) = (row for row in table("Models") if row[0] == f"GLM-{preset.model}")
    command, off = start(tmp_path, gpu, "--max-num-seqs 128" * (gpu == "h200"), preset.stand_in())
    assert_starts(tmp_path, command, gpu)
    assert stock == "none" and not off & set(OPS)
    assert int(value_of(command.flags, "--max-model-len")) == number(context)


def test_another_format_keeps_all_but_the_experts(tmp_path):
    config = configs.model_config("full") | {"quantization_config": {"quant_method": "fp8"}}
    _, off = start(tmp_path, "b300", config=config)
    assert off & set(OPS) == {"moe"}


@pytest.mark.parametrize("row", table("GPUs"), ids=lambda row: row[0])
def test_a_gpus_recipe_fits(row, tmp_path):
    gpu, arguments, context, cache, drafts, _ = row
    command, off = start(tmp_path, gpu := gpu.lower(), arguments)
    assert_starts(tmp_path, command, gpu)
    assert not off and draft_tokens(command.flags) == int(drafts)
    notes = [note.partition(":")[0] for note in command.notes]
    assert notes == ["MTP keeps to 3 drafts"] * (drafts == "3")
    plan = memory.plan_memory(read_config(tmp_path), node_gpus(gpu)[0], command.flags)
    assert plan.context == number(context)
    assert plan.cache_tokens(plan.context) == pytest.approx(number(cache), rel=0.05)


@pytest.mark.parametrize("gpu", ["b200", "h200"])
@pytest.mark.parametrize("row", table("Parallelism"), ids=lambda row: row[0])
def test_which_patches_a_parallelism_leaves_on(row, gpu, tmp_path):
    arguments, stock, draft_graph, scheduler = row
    _, off = start(tmp_path, gpu, arguments)
    assert off & set(OPS) == {"all": set(OPS), "none": set()}.get(stock, set(stock.split(", ")))
    assert ("draft_graph" in off) == (draft_graph == "no")
    assert {patch.name in off for patch in SCHEDULER_PATCHES} == {scheduler == "no"}
