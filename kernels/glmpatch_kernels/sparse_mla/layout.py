"""What sparse attention reads: the paged FP8 cache and each token's selected positions."""

from dataclasses import dataclass

import torch

HEADS = 8
LATENT = 512
ROPE = 64
PAGE = 64
"""Rows in a page of the cache."""
SCALED_ROW = 656
"""Bytes of a row of 512 E4M3 values, an FP32 scale for each 128 of them, and 64 BF16 for RoPE."""
PLAIN_ROW = 576
"""Bytes of a row that is all E4M3, under one scale for the whole cache."""


@dataclass(frozen=True)
class SelectedKeys:
    """The keys of T tokens. A negative position, or a negative page, selects nothing."""

    cache: torch.Tensor  # bytes [pages, PAGE, row]; pages may lie any whole number of rows apart
    page_table: torch.Tensor  # int32 [requests, pages of a request]
    requests: torch.Tensor  # int32 [T]: each token's row of the page table
    positions: torch.Tensor  # int32 [T, selected], within the token's request
    cache_scale: float = 1.0  # of a plain cache

    def __post_init__(self) -> None:
        _, page, row = self.cache.shape
        if (self.cache.dtype, page) != (torch.uint8, PAGE) or row not in (SCALED_ROW, PLAIN_ROW):
            raise ValueError(
                f"the cache must be bytes [pages, {PAGE}, {SCALED_ROW} or {PLAIN_ROW}], "
                f"not {self.cache.dtype} {list(self.cache.shape)}"
            )
        if self.cache.stride()[1:] != (row, 1) or self.cache.stride(0) % row:
            raise ValueError(f"the cache's strides {self.cache.stride()} are not whole rows")
        for name in ("page_table", "requests", "positions"):
            tensor = getattr(self, name)
            if tensor.dtype != torch.int32 or tensor.stride(-1) != 1:
                raise ValueError(f"{name} must be int32, with its last axis contiguous")
