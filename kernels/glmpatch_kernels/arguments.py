"""Checks on what goes into a kernel."""

import torch


def require_tensor(
    name: str, tensor: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...]
) -> None:
    """Kernels index raw memory, so anything else would be misread in silence."""
    if (tensor.dtype, tensor.shape, tensor.is_contiguous()) != (dtype, shape, True):
        raise ValueError(
            f"{name} must be contiguous {dtype} {list(shape)}, "
            f"not {tensor.dtype} {list(tensor.shape)} with strides {tensor.stride()}"
        )
