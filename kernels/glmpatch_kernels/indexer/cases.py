"""Seeded caches and queries for checks and benchmarks. They draw from torch's global generator."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from glmpatch_kernels.indexer import reference
from glmpatch_kernels.indexer.config import IndexerConfig
from glmpatch_kernels.indexer.layout import DIM, GROUP, HEADS, PAGE, ROW, IndexKeys
from glmpatch_kernels.indexer.op import select


def pages_of(keys: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Keys [n x PAGE, DIM] and their four-byte scales [n x PAGE] as bytes [n, PAGE, ROW]."""
    fields = (keys.to(torch.float8_e4m3fn), scales)
    pages = [field.view(torch.uint8).view(len(keys) // PAGE, -1) for field in fields]
    return torch.cat(pages, dim=1).view(-1, PAGE, ROW)


def random_pages(count: int, packed_scales: bool, device: str) -> torch.Tensor:
    exponents = torch.randint(120, 122, (count * PAGE,), dtype=torch.int32, device=device)
    keys = (torch.randn(count * PAGE, DIM, device=device) * 64).clamp(-448, 448)
    return pages_of(keys, exponents * (0x01010101 if packed_scales else 2**23))


def random_keys(lengths: list[int], packed_scales: bool, device: str) -> IndexKeys:
    """Each token is its own request, on shuffled pages."""
    pages = -(-max(lengths) // PAGE)
    return IndexKeys(
        cache=random_pages(len(lengths) * pages, packed_scales, device),
        page_table=torch.randperm(len(lengths) * pages, device=device).int().view(-1, pages),
        lengths=torch.tensor(lengths, dtype=torch.int32, device=device),
        longest=max(lengths),
        packed_scales=packed_scales,
    )


def as_one_request(keys: IndexKeys) -> IndexKeys:
    """All tokens on the first one's pages. Up to a group of them make a lone pass."""
    return replace(keys, page_table=keys.page_table[:1])


def decode_forms(keys: IndexKeys) -> list[IndexKeys]:
    """For each way to score a decode step: these, and the last four in two requests and in one.

    More than two groups of keys also take the other way to select.
    """
    last = replace(keys, page_table=keys.page_table[:2], lengths=keys.lengths[-GROUP:])
    return [keys, last, as_one_request(last)]


def random_query(tokens: int, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    query = (torch.randn(tokens, HEADS, DIM, device=device) * 64).clamp(-448, 448)
    return query.to(torch.float8_e4m3fn), torch.randn(tokens, HEADS, device=device) * 1e-4


def ragged_keys(lengths: list[list[int]], packed_scales: bool, device: str) -> IndexKeys:
    """For each request, the contexts of its tokens."""
    keys = random_keys([max(each) for each in lengths], packed_scales, device)
    flat = [(request, length) for request, each in enumerate(lengths) for length in each]
    requests, contexts = (keys.lengths.new_tensor(column) for column in zip(*flat, strict=True))
    return replace(keys, lengths=contexts, requests=requests)


def rehearse(
    config: IndexerConfig, selected: int, packed_scales: bool, ragged: bool = False
) -> None:
    """Call the op on meta tensors, which inside `compile_only` compiles its kernels."""
    keys = random_keys([4096] * 3 * GROUP, packed_scales, "meta")
    for each in [replace(keys, requests=keys.lengths)] if ragged else decode_forms(keys):
        out = each.lengths.new_empty(len(each.lengths), selected)
        select(*random_query(len(out), "meta"), each, out, config)


def self_check() -> Iterator[tuple[str, float]]:
    """Errors against FP32, at sizes that the interpreter runs in seconds."""
    keys, query = random_keys([50, 3000], False, "cpu"), random_query(2, "cpu")
    out = torch.zeros(2, 64, dtype=torch.int32)
    select(*query, keys, out, IndexerConfig(single_blocks=2, select_blocks=2))
    yield "indexer", reference.error(*query, keys, out)
