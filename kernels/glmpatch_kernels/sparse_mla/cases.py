"""Seeded caches, selections and queries for checks and benchmarks."""

from collections.abc import Iterator

import torch

from glmpatch_kernels.checking import worst_row_error
from glmpatch_kernels.sparse_mla import reference
from glmpatch_kernels.sparse_mla.config import SparseMlaConfig
from glmpatch_kernels.sparse_mla.layout import (
    HEADS,
    LATENT,
    PAGE,
    PLAIN_ROW,
    ROPE,
    SCALED_ROW,
    SelectedKeys,
)
from glmpatch_kernels.sparse_mla.op import attend


def random_rows(count: int, row: int, device: str | torch.device) -> torch.Tensor:
    """Cache rows, bytes [count, row], that decode to values near 1 (plain ones at scale 1)."""
    values = torch.randn(count, LATENT + ROPE, device=device)
    if row == PLAIN_ROW:
        return values.to(torch.float8_e4m3fn).view(torch.uint8)
    scales = (torch.rand(count, 4, device=device) * 3 - 6).exp2()
    latent = values[:, :LATENT] / scales.repeat_interleave(128, dim=1)
    fields = (
        latent.clamp(-448, 448).to(torch.float8_e4m3fn),
        scales,
        values[:, LATENT:].bfloat16(),
    )
    return torch.cat([field.view(torch.uint8) for field in fields], dim=1)


def random_keys(tokens: int, context: int, selected: int, row: int, device: str) -> SelectedKeys:
    """Each token is its own request, on shuffled pages. Draws from torch's global generator."""
    pages = -(-context // PAGE)
    positions = torch.full((tokens, selected), -1, dtype=torch.int32, device=device)
    positions[:, :context] = torch.rand(tokens, context, device=device).argsort(1)[:, :selected]
    return SelectedKeys(
        cache=random_rows(tokens * pages * PAGE, row, device).view(-1, PAGE, row),
        page_table=torch.randperm(tokens * pages, device=device).int().view(tokens, pages),
        requests=torch.arange(tokens, dtype=torch.int32, device=device),
        positions=positions,
        cache_scale=0.75,
    )


def random_query(tokens: int, dtype: torch.dtype, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    """[T, 8, 512] and [T, 8, 64]. At scale 1/16 their softmax is neither flat nor one-hot."""
    q = (torch.randn(tokens, HEADS, LATENT + ROPE, device=device) * 1.5).to(dtype)
    return q[..., :LATENT], q[..., LATENT:]


def random_w_uv(device: str) -> torch.Tensor:
    """BF16 [8, 512, 256], as a view with the strides that it has inside kv_b_proj."""
    kv_b = (torch.randn(HEADS, 192 + 256, LATENT, device=device) * LATENT**-0.5).bfloat16()
    return kv_b[:, 192:].transpose(1, 2)


def rehearse(
    tokens: int, config: SparseMlaConfig, row: int, query_dtype: torch.dtype = torch.bfloat16
) -> None:
    """Call the op on meta tensors, which inside `compile_only` compiles its kernels."""
    keys = random_keys(tokens, 4096, 2048, row, "meta")
    out = torch.empty(tokens, HEADS * 256, dtype=torch.bfloat16, device="meta")
    attend(*random_query(tokens, query_dtype, "meta"), keys, random_w_uv("meta"), 1.0, out, config)


def self_check() -> Iterator[tuple[str, float]]:
    """Errors against FP32, at sizes that the interpreter runs in seconds."""
    for row in (SCALED_ROW, PLAIN_ROW):
        keys, w_uv = random_keys(2, 1000, 512, row, "cpu"), random_w_uv("cpu")
        arguments = (*random_query(2, torch.bfloat16, "cpu"), keys, w_uv, 1 / 16)
        out = w_uv.new_full((2, 2048), torch.nan)
        attend(*arguments, out, SparseMlaConfig(merge_rows=128))
        yield f"sparse MLA, {row}-byte rows", worst_row_error(out, reference.attend(*arguments))
