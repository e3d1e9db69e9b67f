"""How close a kernel's result is to FP32."""

import torch

from glmpatch_kernels.arguments import require_tensor

__all__ = ["TOLERANCE", "error_beyond_rounding", "require_tensor", "worst_row_error"]

TOLERANCE = 8e-3
"""For `worst_row_error`. One rounding to BF16 gives about 2e-3, and an op has two or three."""


def worst_row_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest |actual - expected| / |expected| among the tokens (first axis); NaN if any is."""
    difference = (actual.float().flatten(1) - expected.flatten(1)).norm(dim=1)
    return (difference / expected.flatten(1).norm(dim=1).clamp_min(1e-30)).max().item()


def error_beyond_rounding(
    actual: torch.Tensor, expected: torch.Tensor, rounded: torch.Tensor
) -> float:
    """`worst_row_error` for a coarse format; `rounded` is `expected` rounded to that format.

    Each value counts by how much further from `expected` it lies than the rounded one does. So a
    perfect kernel has 0 whatever the format loses, and a near tie may be rounded either way.
    """
    excess = ((actual.float() - expected).abs() - (rounded - expected).abs()).clamp_min(0)
    return worst_row_error(expected + excess, expected)
