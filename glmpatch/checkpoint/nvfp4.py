"""NVFP4 as modelopt stores it: E2M1 pairs, an E4M3 scale per 16 values, one FP32 scale."""

import torch

from glmpatch.checkpoint.schema import BLOCK

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E4M3_MAX = 448.0
# The largest value that a global scale of 1 can express.
RANGE = _MAGNITUDES[-1] * E4M3_MAX


def quantise(weight: torch.Tensor, global_scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Weights [..., N, K] and FP32 scales [...] to U8 [..., N, K/2] and E4M3 [..., N, K/16]."""
    blocks = (weight.float() / global_scale[..., None, None]).unflatten(-1, (-1, BLOCK))
    sizes = blocks.abs()
    scales = (sizes.amax(-1) / _MAGNITUDES[-1]).clamp(2**-9, E4M3_MAX).to(torch.float8_e4m3fn)
    sizes /= scales.float()[..., None]
    levels = sizes.new_tensor(_MAGNITUDES)
    nearest = torch.bucketize(sizes, (levels[1:] + levels[:-1]) / 2, out_int32=True)
    codes = (nearest.to(torch.uint8) | (blocks < 0).to(torch.uint8) << 3).flatten(-2)
    return codes[..., 0::2] | codes[..., 1::2] << 4, scales


def dequantise(
    packed: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor
) -> torch.Tensor:
    """The inverse of `quantise`, as FP32 [..., N, K]."""
    levels = global_scale.new_tensor([*_MAGNITUDES, *(-level for level in _MAGNITUDES)])
    codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)
    blocks = levels[codes.int()].unflatten(-1, (-1, BLOCK)) * scales.float()[..., None]
    return blocks.flatten(-2) * global_scale[..., None, None]
