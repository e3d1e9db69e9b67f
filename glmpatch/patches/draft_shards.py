"""Shares out what every rank of MTP's draft repeats or gathers: `eh_proj`, and the logits."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm.distributed import get_tp_group
from vllm.models.common.ops.fused_allreduce_rms_norm import fused_allreduce_rms_norm

from glmpatch.ops.adoption import require
from glmpatch.patches.mtp import adopts
from glmpatch.patching import receipts

_NAME = "draft_shards"


def _require_covered(model: Any) -> None:
    ranks, columns = get_tp_group().world_size, 2 * model.config.hidden_size
    require(ranks > 1, "one rank has nothing to share")
    require(columns % ranks == 0, f"{ranks} ranks do not divide eh_proj's {columns} columns")


def _partial_product(projection: torch.nn.Linear, x: torch.Tensor) -> torch.Tensor:
    """This rank's part of the sum. It reads the whole weight in place, so reloading still works."""
    group = get_tp_group()
    x, weight = (t.chunk(group.world_size, 1)[group.rank_in_group] for t in (x, projection.weight))
    receipts.launched(_NAME, "eh_proj")
    return torch.nn.functional.linear(x, weight)


def _reduce_input(block: Any, args: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    normed, summed = fused_allreduce_rms_norm(inputs["hidden_states"], None, block.input_layernorm)
    return args, inputs | {"hidden_states": summed, "attn_in": normed}


def shard_draft(original: Callable[..., Any]) -> Callable[..., Any]:
    def load_draft_model(speculator: Any, *args: Any, **kwargs: Any) -> Any:
        model = original(speculator, *args, **kwargs)
        if not adopts(_NAME, speculator, model, partial(_require_covered, model)):
            return model
        for layer in model.model.layers.values():
            layer._eh_plan = None  # vLLM's own kernels for the whole matrix
            layer.eh_proj.forward = partial(_partial_product, layer.eh_proj)
            layer.mtp_block.register_forward_pre_hook(_reduce_input, with_kwargs=True)
        if not (speculator.use_draft_logits or speculator.use_acceptance_estimator):
            speculator.use_local_argmax_reduction = True
        receipts.note(_NAME, "gathers_logits", not speculator.use_local_argmax_reduction)
        return model

    return load_draft_model
