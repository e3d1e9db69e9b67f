"""Reads one of vLLM's MoE blocks as `MoeWeights`, with no second copy of its experts."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.oracle.nvfp4 import NvFp4MoeBackend
from vllm.model_executor.layers.quantization.modelopt import ModelOptNvFp4FusedMoE

from glmpatch.ops.adoption import require
from glmpatch_kernels.nvfp4_moe import layout
from glmpatch_kernels.nvfp4_moe.reference import dequantize

Matrix = tuple[torch.Tensor, torch.Tensor]  # values and block scales
Reorder = Callable[..., Matrix]


def has_nvfp4_experts(block: Any) -> bool:
    return isinstance(block.experts.routed_experts.quant_method, ModelOptNvFp4FusedMoE)


class Surround:
    """All of a `DeepseekV2MoE` but its routed experts, before vLLM's post-load step."""

    def __init__(self, block: Any, config: Any) -> None:
        self._block = block
        width = block.experts.routed_experts.w13_weight.shape[1] // 2
        count, hidden = block.gate.weight.shape
        problem = layout.unsupported_shape(count, hidden, width, config.num_experts_per_tok)
        require(problem is None, str(problem))
        routing = (config.scoring_func, config.topk_method, config.n_group, config.norm_topk_prob)
        require(routing == ("sigmoid", "noaux_tc", 1, True), f"routing {routing} is not supported")
        require(config.n_shared_experts == 1, "only one shared expert is supported")
        require(block.gate.weight.dtype == torch.bfloat16, "the router is not BF16")
        self._shared_gate_up, gate_up_scales = _as_bf16(block.shared_experts.gate_up_proj, 2)
        self._shared_down, down_scale = _as_bf16(block.shared_experts.down_proj, 1)
        self._shared_scales = torch.cat((gate_up_scales, down_scale))

    def with_experts(
        self, gate_up: Matrix, down: Matrix, global_scales: torch.Tensor
    ) -> layout.MoeWeights:
        """For experts in the stored order, and their FP32 [E, 3] scales: gate, up, down."""
        return layout.MoeWeights(
            self._block.gate.weight.data,
            self._block.gate.e_score_correction_bias.data,
            float(self._block.routed_scaling_factor),
            *gate_up,
            *down,
            self._shared_gate_up,
            self._shared_down,
            torch.cat((global_scales, self._shared_scales[None])),
        )


class LoadedBlock:
    """A `DeepseekV2MoE`, met before vLLM's post-load step changes its scales and its order."""

    def __init__(self, block: Any, config: Any) -> None:
        self.block = block
        self.experts = experts = block.experts.routed_experts
        self._surround = Surround(block, config)
        require(not experts.quant_method.csf_scales, "compressed scales are not supported")
        scales = (experts.w13_weight_scale_2.data, experts.w2_weight_scale_2.data[:, None])
        self._global_scales = torch.cat(scales, dim=1)
        self._last_expert = [
            layout.to_stored_order(values[-1:], scales[-1:], gated=gated)
            for values, scales, gated in self._matrices()
        ]

    @property
    def stock_shares_layout(self) -> bool:
        """Whether vLLM's post-load step leaves the experts in the order that our kernels read."""
        return self.experts.quant_method.nvfp4_backend == NvFp4MoeBackend.FLASHINFER_TRTLLM

    def reorder(self, reorder: Reorder) -> None:
        """Apply `to_stored_order` or its inverse to the experts, in place."""
        for values, scales, gated in self._matrices():
            new_values, new_scales = reorder(values, scales, gated=gated)
            values.copy_(new_values)
            scales.copy_(new_scales)

    def weights(self) -> layout.MoeWeights:
        """Views of the experts, which must by now be in our order, whoever put them there."""
        gate_up, down = ((values, scales) for values, scales, _ in self._matrices())
        for found, expected in zip((gate_up, down), self._last_expert, strict=True):
            same = all(torch.equal(a[-1:], b) for a, b in zip(found, expected, strict=True))
            require(same, "vLLM did not leave the experts in the order of trtllm-gen")
        return self._surround.with_experts(gate_up, down, self._global_scales)

    def copied_weights(self) -> layout.MoeWeights:
        """A copy in our order, for timing against a stock kernel with an order of its own."""
        gate_up, down = (layout.to_stored_order(v, s, gated=g) for v, s, g in self._matrices())
        return self._surround.with_experts(gate_up, down, self._global_scales)

    def _matrices(self) -> Iterator[tuple[torch.Tensor, torch.Tensor, bool]]:
        for name, gated in (("w13_weight", True), ("w2_weight", False)):
            values, scales = getattr(self.experts, name), getattr(self.experts, f"{name}_scale")
            yield values.data.view(torch.uint8), scales.data.view(torch.uint8), gated


def _as_bf16(linear: Any, parts: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A linear layer's weight, and FP32 [parts] global scales. NVFP4 expands to BF16 exactly."""
    weight = linear.weight.data
    if weight.dtype == torch.bfloat16:
        return weight, weight.new_ones(parts, dtype=torch.float32)
    require(hasattr(linear, "weight_scale_2"), "the shared expert is neither BF16 nor NVFP4")
    expanded = dequantize(weight, linear.weight_scale.data.view(torch.uint8))
    return expanded.bfloat16(), linear.weight_scale_2.data.float().reshape(parts).clone()
