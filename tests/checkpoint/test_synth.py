import json
import resource
import subprocess
import sys

import pytest
import torch
from transformers import AutoTokenizer

from glmpatch.checkpoint import configs, generated, nvfp4, presets, schema
from glmpatch.checkpoint.config_reader import read_config
from glmpatch.checkpoint.synth import is_synthetic, write_checkpoint
from glmpatch.cli import main
from glmpatch.errors import GlmpatchError
from support.checkpoints import EXPERT, ROUTER, stored_tensors
from support.public_checkpoints import PRESETS


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_seed_decides_the_bytes(stand_ins, folder):
    write_checkpoint(folder, "tiny", seed=1)
    first, other = contents(stand_ins["nvidia"]), contents(folder)
    assert all(other[name] != first[name] for name in first if name.endswith(".safetensors"))
    write_checkpoint(folder, "tiny", seed=0)
    assert contents(folder) == first


def test_the_low_nibble_comes_first():
    weight = torch.tensor([[6, -0.5, 1.5, 0, 2.9, -4.4] + [0] * 10]) * 2 * 0.25
    packed, scales = nvfp4.quantise(weight, torch.tensor(0.25))
    assert packed[0, :3].tolist() == [0x97, 0x03, 0xE5]
    assert scales.float().tolist() == [[2]]
    assert nvfp4.dequantise(packed, scales, torch.tensor(0.25))[0, 4:6].tolist() == [1.5, -2]


@pytest.mark.parametrize("variant", ["nvidia", "unequal"])
def test_nvfp4_experts_are_the_bf16_ones_quantised(stand_ins, variant):
    quantised, exact = stored_tensors(stand_ins[variant]), stored_tensors(stand_ins["lorbus"])
    for expert in range(5):
        for projection in ("gate_proj", "up_proj", "down_proj"):
            name = f"model.layers.6.mlp.experts.{expert}.{projection}.weight"
            parts = (quantised[name + end] for end in ("", "_scale", "_scale_2"))
            error = (nvfp4.dequantise(*parts) - exact[name]).norm() / exact[name].norm()
            assert 0.08 < error < 0.11


def test_scales_are_distinct_and_the_bias_is_like_the_real_one(stand_ins):
    tensors = stored_tensors(stand_ins["nvidia"])
    ends = ("gate_proj.weight_scale_2", "down_proj.input_scale", ".q_scale", ".k_scale")
    for end in ends:
        values = [tensor.item() for name, tensor in tensors.items() if name.endswith(end)]
        assert len(set(values)) > 0.7 * len(values) > 0
        assert 1 not in values
    gate, up = (tensors[f"{EXPERT}.{half}_proj.weight_scale_2"] for half in ("gate", "up"))
    assert gate == up
    bias = tensors[f"{ROUTER}.e_score_correction_bias"]
    assert bias.dtype == torch.float32
    assert 6.8 < bias.min() < bias.max() - 0.1 < 6.97


def test_rank_is_one_eighth_of_the_real_model(tmp_path):
    assert main(["synth", str(tmp_path), "--size", "rank"]) == 0
    assert generated.is_generated(tmp_path)
    assert is_synthetic(tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))
    config = configs.model_config("rank")
    assert schema.weight_bytes(config, 1, mtp=False) / 2**30 == pytest.approx(54.4, abs=0.05)
    indexers = [layer for layer in range(78) if schema.has_indexer(config, layer)]
    assert indexers == [0, 1, *range(2, 78, 4)]


def test_the_tokenizer_covers_all_text_and_all_ids(tmp_path):
    generated.write_folder(tmp_path, configs.model_config("rank") | {"vocab_size": 3000})
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert len(tokenizer) == 3000
    assert all(tokenizer.decode([token]) for token in range(3000))
    text = "Grüße, 你好 🙂\x00\r\n  def f(x): return <think>a</think>"
    assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text
    for tag in ("<|user|>", "</think>", "<tool_call>", "<arg_key>", "</arg_value>"):
        assert len(tokenizer.encode(tag)) == 1
    call = {"function": {"name": "add", "arguments": {"n": 1}}}
    chat = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "2"},
    ]
    assert tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True) == (
        "[gMASK]<sop><|user|>Hi<|assistant|><tool_call>add<arg_key>n</arg_key><arg_value>1"
        "</arg_value></tool_call><|observation|><tool_response>2</tool_response><|assistant|><think>"
    )


def test_other_files_are_never_overwritten(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "glm_moe_dsa"}')
    before = contents(tmp_path)
    with pytest.raises(GlmpatchError, match="not a synthetic checkpoint"):
        write_checkpoint(tmp_path, "tiny")
    with pytest.raises(GlmpatchError, match="Cannot write"):
        write_checkpoint(tmp_path / "config.json", "tiny")
    assert contents(tmp_path) == before
    assert not is_synthetic(tmp_path)


def test_a_full_disk_leaves_the_earlier_checkpoint(folder):
    before, limits = contents(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, limits[1]))
    try:
        with pytest.raises(GlmpatchError, match=r"Cannot write .*safetensors.*File too large"):
            write_checkpoint(folder, "tiny", seed=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(folder) == before


def test_whoever_may_read_the_config_may_read_the_weights(stand_ins):
    assert len({path.stat().st_mode for path in stand_ins["nvidia"].iterdir()}) == 1


def test_replacing_a_checkpoint_drops_its_shards_and_nothing_else(folder):
    (folder / "notes.txt").write_text("mine")
    write_checkpoint(folder, "rank")
    assert not list(folder.glob("model*"))
    assert (folder / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    "arguments", [{"size": "huge"}, {"size": "tiny", "layout": "x"}, {"size": "tiny", "layers": 0}]
)
def test_an_impossible_config_is_refused(arguments):
    with pytest.raises(GlmpatchError):
        configs.model_config(**arguments)


def test_known_hub_ids_are_pinned():
    assert presets.pinned_revision("nvidia/GLM-5.2-NVFP4").startswith("aec724e8")
    assert presets.pinned_revision("someone/else") is None


@pytest.mark.parametrize("preset", PRESETS, ids=lambda preset: preset.hub_id)
def test_each_preset_has_a_full_size_stand_in(preset, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(preset.stand_in()))
    config = read_config(tmp_path)
    assert 400 < schema.weight_bytes(config, 1, mtp=True) / 1e9 < 500
    indexers = sum(schema.has_indexer(config, layer) for layer in range(78))
    expected = (21, 1_048_576) if preset.model in ("5.2", "5.3") else (78, 202_752)
    assert (indexers, config["max_position_embeddings"]) == expected


def test_generated_weights_cannot_be_accepting(tmp_path):
    with pytest.raises(GlmpatchError, match="need stored weights"):
        write_checkpoint(tmp_path, "rank", accepting=True)


def test_the_launchers_path_imports_no_torch():
    code = (
        "import sys, glmpatch.checkpoint.synth, glmpatch.serving.doctor;"
        "print({'torch', 'vllm', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
