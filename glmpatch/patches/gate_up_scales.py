"""Serves NVFP4 layers right whose gate and up projections have different global scales.

For routed experts vLLM keeps only gate's scale, except under Humming. The up branch is linear, so
the ratio of the two can be put back anywhere after it. For a dense MLP or a shared expert vLLM
keeps the larger scale, so there each half of the output is corrected.
"""

from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.oracle.nvfp4 import NvFp4MoeBackend
from vllm.model_executor.utils import is_weights_pre_processed

from glmpatch.patching import receipts


def keep_up_scale(original: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    def process_weights_after_loading(method: Any, layer: Any) -> None:
        scales = layer.w13_weight_scale_2.data
        if (
            is_weights_pre_processed()
            or method.nvfp4_backend == NvFp4MoeBackend.HUMMING
            or layer.activation.value != "silu"
            or getattr(layer, "swiglu_limit", None) is not None
            or torch.equal(scales[:, 0], scales[:, 1])
        ):
            return original(method, layer)
        ratio = scales[:, 1] / scales[:, 0]
        scales[:, 1] = scales[:, 0]
        if method.nvfp4_backend == NvFp4MoeBackend.FLASHINFER_TRTLLM:
            original(method, layer)
            # This scale applies before the activation is quantised, so its range stays right.
            layer.g1_scale_c.data.mul_(ratio)
        else:
            layer.w2_weight_scale_2.data.mul_(ratio)
            original(method, layer)
        receipts.note("gate_up_scales", "corrected", True)

    return process_weights_after_loading


def keep_linear_scales(original: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    def process_weights_after_loading(method: Any, layer: Any) -> None:
        if earlier := getattr(layer, "_glmpatch_correction", None):
            earlier.remove()  # it was for the weights that these replace
        scales = getattr(layer, "weight_scale_2", None)
        if (
            not is_weights_pre_processed()
            and scales is not None
            and layer.prefix.endswith(".gate_up_proj")
            and len(scales.data.unique()) > 1
        ):
            widths = torch.tensor(layer.logical_widths, device=scales.device)
            factors = (scales.data / scales.data.max()).repeat_interleave(widths)

            def correct(_layer: Any, _inputs: Any, result: tuple[torch.Tensor, Any]) -> None:
                result[0].mul_(factors)

            layer._glmpatch_correction = layer.register_forward_hook(correct)
            scales.data.fill_(scales.data.max())
            receipts.note("gate_up_scales", "corrected", True)
        original(method, layer)

    return process_weights_after_loading
