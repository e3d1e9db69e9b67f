"""Quantises the MTP draft's BF16 experts to NVFP4, so that small batches run on our MoE kernels.

The target model verifies every drafted token, so this can change how many are accepted, but never
an answer. The BF16 experts stay, for the batches that are left to stock.
"""

from collections.abc import Callable
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.models.deepseek_v2 import DeepseekV2MoE
from vllm.model_executor.models.utils import extract_layer_index

from glmpatch.checkpoint import nvfp4
from glmpatch.ops.adoption import on_every_rank, require_supported
from glmpatch.ops.choices import Choices
from glmpatch.ops.moe.adapter import MAX_TOKENS_BESIDE_STOCK, STATE, BlockState, check_block
from glmpatch.ops.moe.weights import Matrix, Surround
from glmpatch.patches import DRAFT_NVFP4
from glmpatch.patching import receipts
from glmpatch_kernels.nvfp4_moe import layout
from glmpatch_kernels.nvfp4_moe.config import MoeConfig

_NAME = "draft_nvfp4"


def _is_bf16_draft(module: Any, target_layers: int) -> bool:
    return (
        isinstance(module, DeepseekV2MoE)
        and extract_layer_index(module.experts.layer_name) >= target_layers
        and module.experts.routed_experts.w13_weight.dtype == torch.bfloat16
    )


def _quantised(weight: torch.Tensor, *, gated: bool) -> tuple[Matrix, torch.Tensor]:
    """BF16 [E, rows, K] in the stored order, and FP32 [E] global scales."""
    peaks = torch.stack([expert.abs().max() for expert in weight]).float()
    global_scales = peaks.clamp_min(1e-20) / nvfp4.RANGE
    # An expert at a time: quantising needs several FP32 copies.
    values, scales = zip(*map(nvfp4.quantise, weight, global_scales), strict=True)
    packed = torch.stack(values), torch.stack([each.view(torch.uint8) for each in scales])
    return layout.to_stored_order(*packed, gated=gated), global_scales


def _weights(block: Any, config: Any) -> layout.MoeWeights:
    surround, experts = Surround(block, config), block.experts.routed_experts
    gate_up, first = _quantised(experts.w13_weight.data, gated=True)
    down, second = _quantised(experts.w2_weight.data, gated=False)
    return surround.with_experts(gate_up, down, torch.stack((first, first, second), dim=1))


def quantise_draft(original: Callable[..., None]) -> Callable[..., None]:
    def process_weights_after_loading(model: Any, model_config: Any, target_device: Any) -> None:
        config = get_current_vllm_config().model_config.hf_config
        blocks = [m for m in model.modules() if _is_bf16_draft(m, config.num_hidden_layers)]
        states = []

        def attempt() -> None:
            require_supported(DRAFT_NVFP4)
            choices = Choices.planned("moe", MoeConfig, max_tokens=MAX_TOKENS_BESIDE_STOCK)
            for block in blocks:
                check_block(weights := _weights(block, config), choices.to_compile())
                states.append(BlockState(choices, weights))

        # Before vLLM's own step, which may shuffle the BF16 experts.
        if blocks and on_every_rank(_NAME, attempt):
            for block, state in zip(blocks, states, strict=True):
                STATE.set(block, state)
            receipts.note(_NAME, "quantised_blocks", len(blocks))
        original(model, model_config, target_device)

    return process_weights_after_loading
