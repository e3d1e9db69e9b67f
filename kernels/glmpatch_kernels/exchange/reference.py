"""The all-reduce and its norm in plain FP32 torch."""

import torch

from glmpatch_kernels.checking import worst_row_error


def all_reduce_norm(
    partials: torch.Tensor, residual: torch.Tensor | None, gain: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """See `op.all_reduce_norm`. `partials` is [ranks, T, hidden]."""
    summed = partials.float().sum(0) + (0 if residual is None else residual.float())
    return torch.nn.functional.rms_norm(summed, gain.shape, gain.float(), eps), summed


def error(found: tuple[torch.Tensor, ...], expected: tuple[torch.Tensor, ...]) -> float:
    return worst_row_error(torch.cat(found), torch.cat(expected))
