"""Ways to read and to damage a synthetic checkpoint."""

import json

import torch
from safetensors.torch import load_file, save_file

from glmpatch.checkpoint.files import CONFIG, INDEX

EXPERT = "model.layers.4.mlp.experts.5"
ATTENTION = "model.layers.2.self_attn"
ROUTER = "model.layers.3.mlp.gate"


def stored_tensors(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def set_config(folder, **values):
    edit_json(folder / CONFIG, lambda config: config.update(values))


def edit_ignore_list(folder, change):
    edit_json(folder / CONFIG, lambda config: change(config["quantization_config"]["ignore"]))


def shard_of(folder, name):
    """The file that holds a tensor; for a new name, the last file."""
    weight_map = json.loads((folder / INDEX).read_text())["weight_map"]
    return folder / weight_map.get(name, max(weight_map.values()))


def edit_tensor(folder, name, change):
    """Store `change(old tensor or None)` under the name. None removes the tensor."""
    path = shard_of(folder, name)
    tensors = {key: value.clone() for key, value in load_file(path).items()}
    if (new := change(tensors.pop(name, None))) is not None:
        tensors[name] = new.contiguous()
        edit_json(folder / INDEX, lambda index: index["weight_map"].update({name: path.name}))
    save_file(tensors, path)


def _tensor_fault(name, change):
    return lambda folder: edit_tensor(folder, name, change)


def _packed(weight):
    return weight[:, ::2].to(torch.uint8)


# Faults that stop vLLM's loader: how to plant each, and what the audit must name.
CRASHES = {
    "wrong shape": (
        _tensor_fault(f"{ATTENTION}.q_a_layernorm.weight", lambda old: old[:64]),
        f"{ATTENTION}.q_a_layernorm.weight is BF16 [64]",
    ),
    "indexer in a shared layer": (
        _tensor_fault("model.layers.3.self_attn.indexer.wk.weight", lambda _: torch.ones(128, 256)),
        "model.layers.3.self_attn.indexer.wk.weight",
    ),
    "fewer experts in the config": (
        lambda folder: set_config(folder, n_routed_experts=8),
        "model.layers.3.mlp.experts.8.up_proj.weight",
    ),
    "quantised indexer": (
        _tensor_fault(f"{ATTENTION}.indexer.wq_b.weight", _packed),
        f"{ATTENTION}.indexer.wq_b",
    ),
    "quantised attention": (
        _tensor_fault(f"{ATTENTION}.o_proj.weight", _packed),
        f"{ATTENTION}.o_proj",
    ),
    "quantised router": (_tensor_fault(f"{ROUTER}.weight", _packed), ROUTER),
    "attention not ignored": (
        lambda folder: edit_ignore_list(folder, lambda it: it.remove("model.layers.4.self_attn*")),
        "model.layers.4.self_attn.q_b_proj",
    ),
    "BF16 MTP layer not ignored": (
        lambda folder: edit_ignore_list(folder, lambda it: it.remove("model.layers.7.*")),
        "model.layers.7.mlp.experts.0.gate_proj",
    ),
    "NVFP4 experts ignored": (
        lambda folder: edit_ignore_list(folder, lambda it: it.append(f"{EXPERT}.up_proj")),
        "model.layers.4.mlp.experts.0.gate_proj",
    ),
}
