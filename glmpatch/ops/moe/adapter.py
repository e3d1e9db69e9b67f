"""Runs vLLM's MoE block on our kernels.

Where vLLM keeps the experts in the order of trtllm-gen (sm_100), we read them in place and the plan
chooses for each token count. Elsewhere (Hopper) we put them in that order instead of vLLM's own,
and then serve every token count.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.models.deepseek_v2 import DeepseekV2MoE
from vllm.platforms import current_platform

from glmpatch.errors import GlmpatchError
from glmpatch.ops.adoption import (
    Slot,
    on_every_rank,
    random_input,
    require,
    require_accuracy,
    require_supported,
)
from glmpatch.ops.all_reduce.state import outbox_for
from glmpatch.ops.choices import Choices
from glmpatch.ops.moe import OP
from glmpatch.ops.moe.weights import LoadedBlock, Reorder, has_nvfp4_experts
from glmpatch.patching import receipts
from glmpatch_kernels.checking import worst_row_error
from glmpatch_kernels.nvfp4_moe import layout, op, reference
from glmpatch_kernels.nvfp4_moe.config import MoeConfig

_NAME = "moe"
_CHECKED_ROWS = 8
# Larger batches belong on FP4 tensor cores, and vLLM must profile and autotune its kernel on them.
MAX_TOKENS_BESIDE_STOCK = 256


@dataclass(frozen=True)
class BlockState:
    choices: Choices[MoeConfig]
    weights: layout.MoeWeights


@dataclass
class _OwnOrder:
    """Marks experts that are in our order, and so must miss vLLM's conversion."""

    loaded: bool = False


STATE = Slot[BlockState](_NAME)
_OWN_ORDER = Slot[_OwnOrder]("own_order")


class _Installation:
    """One model's blocks on their way from the loader to our kernels."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._weights: list[layout.MoeWeights] = []
        self.blocks: list[LoadedBlock] = []

    def read(self) -> None:
        require_supported(OP.patch)
        config = get_current_vllm_config()
        found = [module for module in self._model.modules() if isinstance(module, DeepseekV2MoE)]
        supported = [block for block in found if has_nvfp4_experts(block)]
        if len(supported) < len(found):
            receipts.note(
                _NAME, f"bf16_blocks_in_{type(self._model).__name__}", len(found) - len(supported)
            )
        if supported:
            self.blocks = [LoadedBlock(block, config.model_config.hf_config) for block in supported]
            shared = self.blocks[0].stock_shares_layout
            max_tokens = MAX_TOKENS_BESIDE_STOCK if shared else math.inf
            backend = self.blocks[0].experts.quant_method.nvfp4_backend.name.lower()
            require(
                shared or not current_platform.is_device_capability_family(100),
                f"vLLM's MoE backend {backend} stores the experts in an order of its own",
            )
            self._choices = Choices.planned(_NAME, MoeConfig, max_tokens=max_tokens)
            require(
                shared or self._choices.covers_everything,
                "the plan leaves some sizes to stock, whose kernel here needs another layout",
            )

    def check(self) -> None:
        """Every kernel on the first block, which compiles them all; one kernel on every block."""
        self._weights = [block.weights() for block in self.blocks]
        cases = self._choices.to_compile()
        for index, weights in enumerate(self._weights):
            check_block(weights, cases if index == 0 else cases[:1])

    def commit(self) -> None:
        for loaded, weights in zip(self.blocks, self._weights, strict=True):
            STATE.set(loaded.block, BlockState(self._choices, weights))
        self._choices.announce(always_warmed_up=not self.blocks[0].stock_shares_layout)

    def reorder(self, reorder: Reorder) -> None:
        for block in self.blocks:
            block.reorder(reorder)


def check_block(weights: layout.MoeWeights, cases: Sequence[tuple[int, MoeConfig]]) -> None:
    for tokens, config in cases:
        x = random_input(tokens, weights.router)
        out = op.moe_block(x, weights, config)
        # Tokens do not affect each other, so a few of them check the weights.
        rows = reference.settled_rows(x, weights).nonzero()[-_CHECKED_ROWS:, 0]
        if len(rows):
            error = worst_row_error(out[rows], reference.moe_block(x[rows], weights))
            require_accuracy(error, f"the block at {tokens} tokens")


def install_blocks(original: Callable[..., None]) -> Callable[..., None]:
    def process_weights_after_loading(model: Any, model_config: Any, target_device: Any) -> None:
        installation = _Installation(model)
        if not (on_every_rank(_NAME, installation.read) and installation.blocks):
            return original(model, model_config, target_device)
        if installation.blocks[0].stock_shares_layout:
            original(model, model_config, target_device)
            if on_every_rank(_NAME, installation.check):
                installation.commit()
            return None
        # Checked before vLLM's conversion is given up, so that a failure can still go to stock.
        installation.reorder(layout.to_stored_order)
        if on_every_rank(_NAME, installation.check):
            installation.commit()
            for block in installation.blocks:
                _OWN_ORDER.set(block.experts, _OwnOrder())
        else:
            installation.reorder(layout.to_checkpoint_order)
        return original(model, model_config, target_device)

    return process_weights_after_loading


def skip_conversion(original: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    def process_weights_after_loading(method: Any, layer: Any) -> None:
        if (order := _OWN_ORDER.get(layer)) is None:
            return original(method, layer)
        if order.loaded:
            raise GlmpatchError("Reloading weights needs GLMPATCH_DISABLE=moe.")
        order.loaded = True

    return process_weights_after_loading


def hide_quant_config(original: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    # DeepGEMM's warm-up asks every block for this, and Humming's comes from the skipped conversion.
    def get_fused_moe_quant_config(method: Any, layer: Any) -> Any:
        return None if _OWN_ORDER.get(layer) else original(method, layer)

    return get_fused_moe_quant_config


def run_block(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def forward(block: Any, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        state = STATE.get(block)
        if state is None or (config := state.choices[max(1, len(hidden_states))]) is None:
            return original(block, hidden_states, *args, **kwargs)
        receipts.launched(_NAME, "decode" if config.slots == 8 else "grouped")
        padding = get_moe_padding_mask(len(hidden_states))
        outbox = outbox_for(block, len(hidden_states))
        return op.moe_block(hidden_states, state.weights, config, padding, outbox)

    return forward
