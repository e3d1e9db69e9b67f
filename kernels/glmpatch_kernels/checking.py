"""How close a kernel must come to its FP32 reference."""

import torch

TOLERANCE = 8e-3
"""For `worst_row_error`. One rounding to BF16 gives about 2e-3, and an op has two or three."""


def worst_row_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest |actual - expected| / |expected| among the tokens (first axis); NaN if any is."""
    difference = (actual.float().flatten(1) - expected.flatten(1)).norm(dim=1)
    return (difference / expected.flatten(1).norm(dim=1).clamp_min(1e-30)).max().item()
