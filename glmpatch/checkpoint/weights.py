"""The weights of a synthetic checkpoint: random, but shaped so that a fault shows in the logits.

With plain random weights, rounding noise flips the choice of experts and keys, each flip causes
more in the next layer, and two correct servers differ as much as a faulty one. So every fourth
hidden channel is a *token channel*: layers barely write to it, and whatever makes a choice reads
little else. The choices are then steady, and each layer's error reaches the logits just once.

An *accepting* checkpoint also lets MTP's drafts be right. The LM head favours two successors of
each token, and what the layers write decides between them. The last layer writes the most, and the
MTP layer is its twin: so a draft is right clearly more often if its attention and experts work.
"""

import json
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from glmpatch.checkpoint import nvfp4, schema, tokenizer
from glmpatch.checkpoint.configs import MARKER, Config
from glmpatch.checkpoint.draws import Draws
from glmpatch.checkpoint.files import INDEX
from glmpatch.checkpoint.schema import Mlp, Part, Plain
from glmpatch.errors import GlmpatchError

Named = Iterator[tuple[str, torch.Tensor]]

_TOKEN_CHANNELS = slice(None, None, 4)
_LEAK = 0.02  # the relative size of writes to token channels, and of a chooser's other reads
_CHOOSERS = ("q_a_proj", "kv_a_proj_with_mqa", "wk", "weights_proj")
_BIAS_SPREAD = 0.12
# The RMS of a projection's output for inputs of RMS 1, where that is not 1.
_GAINS = {"q_b_proj": 2.25, "o_proj": 0.75, "lm_head": 4.0, "eh_proj": 0.1}
_GATE_GAIN, _UP_GAIN = 1.4, 0.7
_DOWN_GAINS = {Part.DENSE: 0.25, Part.SHARED: 0.2, Part.ROUTED: 0.6}
# Up's global scale over gate's, by expert, when they are to differ.
_UNEQUAL_RATIOS = (0.1, 1.25, 10.0, 0.5, 3.0)
_BATCH_WEIGHTS = 2**26
# For an accepting checkpoint: how many successors a token has, their lead before the final norm,
# the gain of the rest of the head, and the factors on what the twins and the others write.
_SUCCESSORS, _LEAD, _ACCEPTING_HEAD_GAIN = 2, 28.0, 2.5
_TWIN_GAINS = {"self_attn": 2.5, "mlp": 3.5}
_OTHERS_GAIN = 0.3
_WRITERS = 4


def write_shards(folder: Path, config: Config) -> None:
    """Make the weights, on the GPU if there is one, while threads write one file a layer."""
    weights = Weights(config, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    # Mapika's checkpoint lacks the MTP layer. The stand-in's config still announces it.
    layers = config["num_hidden_layers"] + (config[MARKER]["layout"] != "mapika")
    shards = [weights.outer(), *map(weights.layer, range(layers))]
    weight_map: dict[str, str] = {}
    total_size, writes = 0, {}
    with ThreadPoolExecutor(_WRITERS) as pool:
        for number, tensors in enumerate(map(dict, shards), 1):
            path = folder / f"model-{number:05}-of-{len(shards):05}.safetensors"
            weight_map |= dict.fromkeys(tensors, path.name)
            total_size += sum(tensor.nbytes for tensor in tensors.values())
            writes[path] = pool.submit(save_file, tensors, path, {"format": "pt"})
    torch.cuda.empty_cache()  # the caller may go on to start a server on this GPU
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True))
    for path, write in writes.items():
        try:
            write.result()
        except SafetensorError as error:
            raise GlmpatchError(f"Cannot write {path}. {error}.") from error
        shutil.copymode(folder / INDEX, path)  # The library leaves it readable by its owner alone.


class Weights:
    """Makes a config's tensors on `device`, and yields them on the CPU by checkpoint name."""

    def __init__(self, config: Config, device: torch.device) -> None:
        self._config = config
        self._marker = config[MARKER]
        self._accepting = self._marker.get("accepting", False)
        last, mtp = (f"model.layers.{config['num_hidden_layers'] + n}." for n in (-1, 0))
        self._twins = (last, mtp) if self._accepting else ()
        shared = {f"{mtp}shared_head.norm": "model.norm", mtp: last} if self._accepting else {}
        self._draws = Draws(self._marker["seed"], device, shared)
        self._writes = torch.ones(config["hidden_size"], device=device)
        self._writes[_TOKEN_CHANNELS] = _LEAK
        self._reads = 1 / self._writes
        self._reads /= self._reads.square().mean().sqrt()

    def outer(self) -> Named:
        """Embedding, final norm and LM head."""
        for tensor in schema.outer_tensors(self._config):
            yield tensor.name, self._plain(tensor)

    def layer(self, layer: int) -> Named:
        """One decoder layer, or the MTP layer."""
        for item in schema.layer_tensors(self._config, layer):
            if isinstance(item, Mlp):
                yield from self._mlp(item)
            else:
                yield item.name, self._plain(item)
        attention = f"model.layers.{layer}.self_attn"
        for name in ("q_scale", "k_proj.k_scale", "v_proj.v_scale"):
            scale = self._draws.cache_scale(attention, name.rpartition(".")[2])
            yield f"{attention}.{name}", scale.cpu()

    def _plain(self, tensor: Plain) -> torch.Tensor:
        name, shape = tensor.name, tensor.shape
        if tensor.part is Part.ROUTER:
            return self._router(tensor).cpu()
        if name.endswith(".bias"):
            values = 0.1 * self._draws.normal(name, *shape)
        elif tensor.part is Part.NORM:
            values = self._draws.norm_weight(name, *shape)
        elif tensor.part is Part.EMBEDDING:
            values = self._draws.normal(name, *shape)
        else:
            values = self._projection(tensor)
        in_fp32 = self._marker["layout"] == "lorbus" and ".weights_proj." in name
        return values.bfloat16().to(torch.float32 if in_fp32 else torch.bfloat16).cpu()

    def _projection(self, tensor: Plain) -> torch.Tensor:
        kind = tensor.name.split(".")[-2]
        values = self._draws.normal(tensor.name, *tensor.shape)
        values *= _GAINS.get(kind, 1.0) / tensor.shape[1] ** 0.5
        if kind in _CHOOSERS:
            values *= self._reads
        elif kind == "o_proj":
            values *= self._writes_of(tensor.name)
        elif kind == "eh_proj" and self._accepting:
            # The draft's layer then sees the token as its twin does.
            values *= self._writes[:, None]
            enorm = self._draws.norm_weight(tensor.name.replace("eh_proj", "enorm"), len(values))
            values.diagonal().add_(1 / enorm)
        elif kind == "eh_proj":
            # Passing the embedding through makes the draft right now and then. Only an accepted
            # draft lets the later rows of a verification step reach the output.
            values.diagonal().add_(1.0)
        elif kind == "lm_head":
            # Greedy output is then valid text that never stops early.
            words = tokenizer.word_ids(len(values))
            values[: words.start] *= 0.1
            values[words.stop :] *= 0.1
            if self._accepting:
                self._favour_successors(values, words)
        return values

    def _writes_of(self, name: str) -> torch.Tensor:
        """FP32 [hidden, 1]: the gain with which that module writes to each channel."""
        if name.startswith(self._twins):
            return _TWIN_GAINS[name.split(".")[3]] * self._writes[:, None]
        return (_OTHERS_GAIN if self._accepting else 1.0) * self._writes[:, None]

    def _favour_successors(self, head: torch.Tensor, words: range) -> None:
        """Add each token's embedding to its successors' rows of the head, [vocabulary, hidden]."""
        tokens, hidden = head.shape
        head *= _ACCEPTING_HEAD_GAIN / _GAINS["lm_head"]
        embedding = self._draws.normal("model.embed_tokens.weight", tokens, hidden)
        embedding *= _LEAD / hidden
        for number in range(_SUCCESSORS):
            order = self._draws.uniform(f"successor {number}", 0, 1, tokens).argsort(stable=True)
            # There are more tokens than words, so a few words follow one more.
            for part in order.split(len(words)):
                head[words.start : words.start + len(part)] += embedding[part]

    def _router(self, tensor: Plain) -> torch.Tensor:
        module, top_k = tensor.name.rpartition(".")[0], self._config["num_experts_per_tok"]
        bias, gains = self._draws.router(module, tensor.shape[0], top_k, _BIAS_SPREAD)
        if len(tensor.shape) == 1:
            return bias
        rows = self._draws.normal(tensor.name, *tensor.shape) * self._reads
        return (torch.nn.functional.normalize(rows) * gains[:, None]).bfloat16()

    def _mlp(self, mlp: Mlp) -> Named:
        ignore = self._config["quantization_config"]["ignore"]
        quantised = schema.is_quantised(mlp, "down_proj", ignore)
        step = max(1, _BATCH_WEIGHTS // (mlp.hidden * mlp.width))
        for start in range(0, mlp.count, step):
            blocks = range(start, min(start + step, mlp.count))
            weights = self._swiglu(mlp, blocks)
            stored = (
                self._quantised(mlp, blocks, weights)
                if quantised
                else {(projection, "weight"): batch for projection, batch in weights.items()}
            )
            for (projection, leaf), batch in stored.items():
                for index, values in zip(blocks, batch.cpu(), strict=True):
                    yield f"{mlp.module(index, projection)}.{leaf}", values

    def _swiglu(self, mlp: Mlp, blocks: range) -> dict[str, torch.Tensor]:
        """BF16 [blocks, out, in] for each projection."""
        gains: dict[str, float | torch.Tensor] = {
            "gate_proj": _GATE_GAIN,
            "up_proj": _UP_GAIN,
            "down_proj": _DOWN_GAINS[mlp.part] * self._writes_of(mlp.name),
        }
        weights = {}
        for projection, shape in mlp.shapes.items():
            name = mlp.module(blocks.start, projection)
            sizes = self._draws.uniform(f"{name}.size", 0.7, 1.3, len(blocks), 1, 1)
            values = self._draws.normal(name, len(blocks), *shape)
            weights[projection] = (
                values * (sizes * gains[projection] / shape[1] ** 0.5)
            ).bfloat16()
        return weights

    def _quantised(
        self, mlp: Mlp, blocks: range, weights: dict[str, torch.Tensor]
    ) -> dict[tuple[str, str], torch.Tensor]:
        """The four stored tensors of each projection, with the blocks as first dimension."""
        gate, up, down = (w.abs().amax((1, 2)).float() / nvfp4.RANGE for w in weights.values())
        gate = up = torch.maximum(gate, up)
        if self._marker.get("unequal_scales") and mlp.part is Part.ROUTED:
            ratios = gate.new_tensor([_UNEQUAL_RATIOS[i % len(_UNEQUAL_RATIOS)] for i in blocks])
            # Only ever raise a global scale: a lower one would clip the largest weights.
            gate, up = gate / ratios.clamp(max=1), up * ratios.clamp(min=1)
        stored = {}
        for (projection, batch), scale in zip(weights.items(), (gate, up, down), strict=True):
            is_down = projection == "down_proj"
            stream = mlp.module(blocks.start, "down_input" if is_down else "input")
            packed, block_scales = nvfp4.quantise(batch, scale)
            stored[projection, "weight"] = packed
            stored[projection, "weight_scale"] = block_scales
            stored[projection, "weight_scale_2"] = scale.clone()  # safetensors refuses aliases
            stored[projection, "input_scale"] = self._draws.input_scales(
                stream, len(blocks), after_swiglu=is_down
            )
        return stored
