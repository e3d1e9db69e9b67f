"""Serves experts right whose gate and up projections have different global scales.

vLLM keeps only gate's scale, except under Humming. The up branch is linear, so the ratio of the
two can be put back anywhere after it.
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
