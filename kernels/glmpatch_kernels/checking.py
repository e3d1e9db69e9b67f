"""Checks on what goes into a kernel, and on how close its result is to FP32."""

import torch

TOLERANCE = 8e-3
"""For `worst_row_error`. One rounding to BF16 gives about 2e-3, and an op has two or three."""


def worst_row_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest |actual - expected| / |expected| among the tokens (first axis); NaN if any is."""
    difference = (actual.float().flatten(1) - expected.flatten(1)).norm(dim=1)
    return (difference / expected.flatten(1).norm(dim=1).clamp_min(1e-30)).max().item()


def require_tensor(
    name: str, tensor: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...]
) -> None:
    """Kernels index raw memory, so anything else would be misread in silence."""
    if (tensor.dtype, tensor.shape, tensor.is_contiguous()) != (dtype, shape, True):
        raise ValueError(
            f"{name} must be contiguous {dtype} {list(shape)}, "
            f"not {tensor.dtype} {list(tensor.shape)} with strides {tensor.stride()}"
        )
