"""Writes a synthetic checkpoint's safetensors shards, one per layer, and their index."""

import json
import struct
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch

from glmpatch.checkpoint.configs import MARKER, Config
from glmpatch.checkpoint.files import INDEX
from glmpatch.checkpoint.weights import Weights

_WRITERS = 4
_DTYPES = {
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.uint8: "U8",
}


def write_shards(folder: Path, config: Config) -> None:
    """Make the weights, on the GPU if there is one, while threads write finished shards."""
    weights = Weights(config, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    # Mapika's checkpoint lacks the MTP layer. The stand-in's config still announces it.
    layers = config["num_hidden_layers"] + (config[MARKER]["layout"] != "mapika")
    shards = [weights.outer(), *map(weights.layer, range(layers))]
    weight_map: dict[str, str] = {}
    total_size = 0
    writes: list[Future[None]] = []
    with ThreadPoolExecutor(_WRITERS) as pool:
        for number, shard in enumerate(shards, 1):
            name = f"model-{number:05}-of-{len(shards):05}.safetensors"
            tensors = dict(shard)
            weight_map |= dict.fromkeys(tensors, name)
            total_size += sum(tensor.nbytes for tensor in tensors.values())
            writes.append(pool.submit(_write_shard, folder / name, tensors))
    torch.cuda.empty_cache()  # the caller may go on to start a server on this GPU
    for write in writes:
        write.result()
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True))


def _write_shard(path: Path, tensors: dict[str, torch.Tensor]) -> None:
    """Stream tensors from where they lie. Some safetensors releases first copy them, in the GIL."""
    # Widest type first keeps every tensor aligned.
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in names:
        tensor = tensors[name]
        span = [offset, offset := offset + tensor.nbytes]
        header[name] = {"dtype": _DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name in names:
            file.write(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
