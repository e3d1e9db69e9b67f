"""vLLM's real model and loaders, run on the CPU, on sound and on damaged checkpoints."""

import shutil
import subprocess
import sys

import pytest
import torch

from glmpatch.checkpoint import configs, generated, nvfp4
from support.checkpoints import CRASHES, stored_tensors

# vLLM replaces it with the target's head after loading.
DRAFT_HEAD = "model.layers.7.shared_head.head.weight"


@pytest.fixture(scope="module")
def loaded(stand_ins, tmp_path_factory):
    """A function from a checkpoint's name to its parameters, or to vLLM's traceback."""
    inputs, out = tmp_path_factory.mktemp("inputs"), tmp_path_factory.mktemp("loaded")
    for name, (plant, _) in CRASHES.items():
        plant(shutil.copytree(stand_ins["nvidia"], inputs / name))
    for name, layout in {"made": "nvidia", "made again": "nvidia", "made FP4": "mapika"}.items():
        generated.write_folder(inputs / name, configs.model_config("tiny", layout=layout))
    folders = [*stand_ins.values(), *inputs.iterdir()]
    subprocess.run([sys.executable, "-m", "support.vllm_loading", out, *folders], check=True)
    return lambda name: torch.load(out / f"{name}.pt")


@pytest.mark.parametrize("name", [*configs.LAYOUTS, "unequal", "made", "made FP4"])
def test_every_parameter_gets_its_values(loaded, name):
    parameters = loaded(name)
    assert isinstance(parameters, dict), parameters
    assert {key for key, value in parameters.items() if value.float().isnan().any()} <= {DRAFT_HEAD}
    assert any(".mtp_block." in key for key in parameters) == (name != "mapika")


def test_gate_and_up_arrive_with_their_own_scales(loaded, stand_ins):
    stored, parameters = stored_tensors(stand_ins["unequal"]), loaded("unequal")
    for leaf in ("weight", "weight_scale", "weight_scale_2", "input_scale"):
        halves = (stored[f"model.layers.3.mlp.experts.2.{h}_proj.{leaf}"] for h in ("gate", "up"))
        fused = parameters[f"model.layers.3.mlp.experts.routed_experts.w13_{leaf}"][2]
        assert torch.equal(fused.flatten().float(), torch.stack([*halves]).flatten().float())


def test_vllm_drops_stored_cache_scales_but_not_generated_ones(loaded):
    """-1 is vLLM's mark for a scale that was not loaded."""
    for scale in ("model.layers.0.self_attn.q_scale", "model.layers.0.self_attn.k_scale"):
        assert loaded("nvidia")[scale] == -1
        assert 0.01 < loaded("made")[scale] < 0.1


def test_generated_weights_are_seeded_and_keep_the_variance(loaded):
    first, second = loaded("made"), loaded("made again")
    assert all(torch.equal(first[key].float(), second[key].float()) for key in first)
    prefix = "model.layers.3.mlp.experts.routed_experts.w13_weight"
    scales = first[f"{prefix}_scale_2"]
    assert torch.equal(scales[:, 0], scales[:, 1])
    assert len(scales.unique()) == 16
    rows = nvfp4.dequantise(first[prefix], first[f"{prefix}_scale"], scales[:, 0])
    assert rows.norm(dim=-1).mean() == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize("name", CRASHES)
def test_what_the_audit_refuses_stops_vllm(loaded, name):
    assert "load_weights" in loaded(name)
