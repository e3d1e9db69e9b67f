import itertools
import json
import math
import os
import shutil
import struct
import subprocess
import sys

import pytest
import torch

from glmpatch.checkpoint import configs, files, schema
from glmpatch.checkpoint.audit import audit_checkpoint
from glmpatch.cli import main
from support.checkpoints import (
    CRASHES,
    EXPERT,
    ROUTER,
    edit_json,
    edit_tensor,
    set_config,
    shard_of,
    stored_tensors,
)

MOE = [3, 4, 5, 6]
BF16_MTP = {"shared experts": "BF16", "routed experts": "BF16"}


def messages(folder, *, errors=True):
    found = (f for f in audit_checkpoint(folder).findings if f.is_error == errors)
    return "\n".join(line for finding in found for line in (finding.message, *finding.tensors))


def header_of(text):
    return struct.pack("<Q", len(text)) + text


@pytest.mark.parametrize(
    ("layout", "dense", "shared", "routed", "mtp"),
    [
        ("nvidia", [], [], MOE, BF16_MTP),
        ("lukealonso", [], [], MOE, BF16_MTP | {"routed experts": "NVFP4"}),
        ("mapika", [0, 1, 2], MOE, MOE, None),
        ("nvidia-5", [0, 1, 2], MOE, MOE, BF16_MTP),
        ("lorbus", [2], [], [3, 4], BF16_MTP),
    ],
)
def test_each_public_layout_is_described(stand_ins, capsys, layout, dense, shared, routed, mtp):
    assert main(["audit", str(stand_ins[layout]), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    expected = {"dense MLP": dense, "shared experts": shared, "routed experts": routed}
    assert (report["nvfp4_layers"], report["mtp"]) == (expected, mtp)
    assert report["errors"] == report["warnings"] == []
    stored = sum(tensor.nbytes for tensor in stored_tensors(stand_ins[layout]).values())
    config = audit_checkpoint(stand_ins[layout]).config
    assert schema.weight_bytes(config, 1, mtp=bool(mtp)) == pytest.approx(stored, rel=0.001)


def test_unequal_scales_are_a_warning(stand_ins, capsys):
    assert main(["audit", str(stand_ins["unequal"])]) == 0
    printed = capsys.readouterr().out
    assert "routed experts: NVFP4 in layers 3-6" in printed
    assert "(64):\n    model.layers.3.mlp.experts.0 has up / gate = 0.1\n" in printed


def test_a_rounded_router_bias_is_a_warning(folder):
    edit_tensor(folder, f"{ROUTER}.e_score_correction_bias", torch.Tensor.bfloat16)
    assert audit_checkpoint(folder).is_fit
    assert ROUTER in messages(folder, errors=False)


@pytest.mark.parametrize("name", CRASHES)
def test_what_would_stop_vllm_is_named(folder, name):
    plant, named = CRASHES[name]
    plant(folder)
    assert named in messages(folder)
    assert main(["audit", str(folder)]) == 1


@pytest.mark.parametrize("leaf", ["input_scale", "weight_scale_2"])
@pytest.mark.parametrize("value", [None, 0.0, -1.0, math.nan, math.inf])
def test_an_unusable_scale_is_named(folder, leaf, value):
    name = f"{EXPERT}.down_proj.{leaf}"
    edit_tensor(folder, name, lambda _: None if value is None else torch.tensor(value))
    (finding,) = audit_checkpoint(folder).findings
    # vLLM serves an expert that calibration never reached, with the others' largest input scale.
    assert finding.is_error != ((leaf, value) == ("input_scale", 0))
    assert finding.tensors == [name if value is None else f"{name} is {value}"]


@pytest.mark.parametrize(
    ("modules", "fit"),
    [
        (["3.mlp.shared_experts.up_proj"], True),
        (["3.mlp.shared_experts.up_proj", "3.mlp.shared_experts.gate_proj"], False),
        (["0.mlp.down_proj"], False),
        ([f"3.mlp.experts.{expert}.down_proj" for expert in range(16)], False),
    ],
)
def test_a_zero_input_scale_blocks_where_no_other_stands_in(stand_ins, tmp_path, modules, fit):
    folder = shutil.copytree(stand_ins["mapika"], tmp_path / "model")
    for module in modules:
        edit_tensor(folder, f"model.layers.{module}.input_scale", torch.zeros_like)
    assert audit_checkpoint(folder).is_fit == fit


@pytest.mark.parametrize(
    ("name", "change"),
    [
        (f"{ROUTER}.e_score_correction_bias", lambda old: old.half() / 0),
        (f"{EXPERT}.up_proj.weight_scale", lambda old: old.view(torch.uint8)),
        ("model.layers.6.self_attn.indexer.wk.weight", lambda old: old.to(torch.float8_e4m3fn)),
        ("model.layers.7.eh_proj.weight", lambda _: None),
    ],
)
def test_what_would_load_but_serve_garbage_is_named(folder, name, change):
    edit_tensor(folder, name, change)
    assert name.removesuffix(".weight") in messages(folder)


def test_a_weights_only_checkpoint_needs_no_input_scales(folder):
    edit_tensor(folder, f"{EXPERT}.up_proj.input_scale", lambda _: None)
    groups = {"config_groups": {"group_0": {"input_activations": None}}}
    edit_json(folder / files.CONFIG, lambda config: config["quantization_config"].update(groups))
    assert audit_checkpoint(folder).findings == []


def test_older_exports_with_exact_names_in_their_own_file(folder):
    modules = {
        name.removesuffix(".weight")
        for name, tensor in stored_tensors(folder).items()
        if tensor.dtype == torch.bfloat16
    }
    settings = {"quant_algo": "NVFP4", "exclude_modules": [*modules, "model.layers.7.head"]}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    edit_json(folder / files.CONFIG, lambda config: config.pop("quantization_config"))
    assert audit_checkpoint(folder).findings == []


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1], "cut short"),
        (lambda data: data + b"0", "too long"),
        (lambda data: b"", "of 0 bytes"),
        (lambda data: data[:100], "of 100 bytes"),
        (lambda data: b"\xff" * 8 + data[8:], "header too large"),
        (lambda data: b"version https://git-lfs", "Git LFS pointer"),
        (lambda data: header_of(b"[" * 100_000), "invalid JSON"),
        (lambda data: header_of(b'{"\xff": 1}'), "invalid UTF-8"),
        (lambda data: header_of(b'{"x": 1}'), "invalid JSON"),
        (lambda data: header_of(b'{"x": ["U8", [1], [0, 1]]}') + b"0", "is damaged"),
        (lambda data: data.replace(b'"U8"', b'"U9"', 1), "U9"),
        (lambda data: data.replace(b"[16]", b"[17]", 1), "invalid shape"),
        (lambda data: data.replace(b"[0,4]", b"[1,5]", 1), "invalid offset for tensor `model."),
    ],
)
def test_a_damaged_shard_is_named(folder, damage, cause):
    shard = shard_of(folder, f"{ROUTER}.weight")
    shard.write_bytes(damage(shard.read_bytes()))
    (finding,) = audit_checkpoint(folder).findings
    (line,) = finding.tensors
    assert finding.is_error
    assert shard.name in line
    assert cause in line


def test_an_oversized_header_is_not_read(folder):
    with shard_of(folder, "lm_head.weight").open("wb") as shard:
        shard.write(struct.pack("<Q", 2**33))
        shard.truncate(2**34)
    assert "header too large" in messages(folder)


@pytest.mark.parametrize(
    ("replace", "cause"),
    [
        (lambda path: None, "missing"),
        (lambda path: path.symlink_to("gone"), "a broken link"),
        (os.mkfifo, "not a regular file"),
    ],
)
@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model-00002-*"])
def test_an_absent_file_is_named(folder, name, replace, cause):
    (path,) = folder.glob(name)
    path.unlink()
    replace(path)
    assert f"{path} is {cause}" in messages(folder)


def test_a_hub_cache_snapshot_of_links(folder, tmp_path):
    snapshot = tmp_path / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    for path in folder.iterdir():
        (snapshot / path.name).symlink_to(f"../../{folder.name}/{path.name}")
    assert audit_checkpoint(snapshot).findings == []


@pytest.mark.parametrize("name", ["a\0b", "\ud800", 7])
def test_an_index_that_names_no_possible_file_is_a_finding(folder, name):
    edit_json(folder / files.INDEX, lambda index: index["weight_map"].update(x=name))
    assert "no weight_map" in messages(folder)


def test_the_index_cannot_point_outside(folder):
    edit_json(folder / files.INDEX, lambda index: index["weight_map"].update(x="../x.safetensors"))
    assert "outside the checkpoint" in messages(folder)
    (folder / files.INDEX).unlink()
    assert audit_checkpoint(folder).findings == []


@pytest.mark.parametrize(
    "values",
    [
        {"model_type": "llama"},
        {"hidden_size": "256"},
        {"n_routed_experts": 10**9},
        {"moe_layer_freq": 0},
        {"indexer_types": ["shared"] * 7},
        {"index_topk_pattern": 3},
    ],
)
def test_a_bad_config_value_is_named(folder, values):
    set_config(folder, **values)
    assert next(iter(values)) in messages(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_vllm_cannot_decode_says_how_to_save_it(folder, encoding):
    path = folder / files.CONFIG
    text = path.read_text().replace("\n", "\r\n")
    path.write_bytes(text.encode(encoding))
    assert "in UTF-8 with no byte order mark" in messages(folder)
    path.write_bytes(text.encode())
    assert audit_checkpoint(folder).is_fit


def test_names_stay_text(folder, capsys):
    edit_tensor(folder, "\x1b[2J\nFit to serve.", lambda _: torch.ones(1))
    assert main(["audit", str(folder)]) == 1
    assert "    \\x1b[2J\\nFit to serve.\n" in capsys.readouterr().out


def real_entries(items, ignore):
    """Name, type, bytes per value and shape of each tensor."""
    for item in items:
        if isinstance(item, schema.Plain):
            yield item.name, *(("F32", 4) if "score" in item.name else ("BF16", 2)), item.shape
            continue
        for index, (projection, (n, k)) in itertools.product(
            range(item.count), item.shapes.items()
        ):
            module = item.module(index, projection)
            if not schema.is_quantised(item, projection, ignore):
                yield f"{module}.weight", "BF16", 2, (n, k)
                continue
            yield f"{module}.weight", "U8", 1, (n, k // 2)
            yield f"{module}.weight_scale", "F8_E4M3", 1, (n, k // 16)
            yield from ((f"{module}.{s}", "F32", 4, ()) for s in ("weight_scale_2", "input_scale"))


def test_the_real_size_takes_little_memory(tmp_path):
    """433 GiB of sparse files, in which only the F32 tensors are written."""
    config = configs.model_config("rank")
    for key in ("num_attention_heads", "intermediate_size", "moe_intermediate_size", "vocab_size"):
        config[key] *= 8
    ignore = config["quantization_config"]["ignore"]
    shards = [schema.outer_tensors(config), *(schema.layer_tensors(config, n) for n in range(79))]
    with files.new_checkpoint(tmp_path, config) as staging:
        for number, items in enumerate(shards):
            header, end, floats = {}, 0, 0
            for name, dtype, size, shape in sorted(
                real_entries(items, ignore), key=lambda e: -e[2]
            ):
                span = [end, end := end + size * math.prod(shape)]
                header[name] = {"dtype": dtype, "shape": shape, "data_offsets": span}
                floats += math.prod(shape) * (dtype == "F32")
            start = header_of(json.dumps(header).encode())
            with (staging / f"{number}.safetensors").open("wb") as shard:
                shard.write(start + struct.pack("<f", 0.5) * floats)
                shard.truncate(len(start) + end)
    limited = 'ulimit -d 1048576 && OMP_NUM_THREADS=1 exec "$0" -m glmpatch audit "$1" --json'
    report = json.loads(subprocess.check_output(["sh", "-c", limited, sys.executable, tmp_path]))
    for shard in tmp_path.glob("*.safetensors"):
        shard.unlink()  # so that nothing ever copies them
    assert report["tensors"] > 230_000
    assert report["bytes_per_rank"] / 2**30 == pytest.approx(54.4, abs=0.05)
