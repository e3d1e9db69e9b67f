"""The indexer in plain FP32 torch."""

import math
from collections.abc import Sequence

import torch

from glmpatch_kernels.indexer.layout import DIM, PAGE, IndexKeys


def decode_pages(pages: torch.Tensor, packed_scales: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Bytes [n, PAGE, ROW] as FP32 keys [n x PAGE, DIM] and their scales [n x PAGE]."""
    keys, scales = (part.contiguous() for part in pages.flatten(1).split(PAGE * DIM, dim=1))
    if packed_scales:
        factors = (scales.view(-1, 4).float() - 127).exp2().mean(dim=1)
    else:
        factors = scales.view(torch.float32).flatten()
    return keys.view(torch.float8_e4m3fn).view(-1, DIM).float(), factors


def scores(query: torch.Tensor, weights: torch.Tensor, keys: IndexKeys, token: int) -> torch.Tensor:
    """FP32 [the token's context]."""
    length = max(0, int(keys.lengths[token]))
    if keys.requests is None:
        table = keys.page_table[token * len(keys.page_table) // len(keys.lengths)]
    else:
        table = keys.page_table[keys.requests[token]]
    values, scales = decode_pages(keys.cache[table[: -(-length // PAGE)]], keys.packed_scales)
    return ((values @ query[token].float().T).relu() @ weights[token] * scales)[:length]


def best(scores: torch.Tensor, count: int) -> torch.Tensor:
    """The first `count` positions of a stable descending sort, in ascending order."""
    return scores.sort(descending=True, stable=True).indices[:count].sort().values


def error(
    query: torch.Tensor,
    weights: torch.Tensor,
    keys: IndexKeys,
    out: torch.Tensor,
    tokens: Sequence[int] | None = None,
) -> float:
    """How far the worst selected score is below the cut, in standard deviations of the scores.

    Another order of sums may rightly swap keys at the cut. A malformed selection gives infinity.
    `tokens` limits the check to those.
    """
    worst = 0.0
    for token in range(len(out)) if tokens is None else tokens:
        row = out[token]
        expected, found = scores(query, weights, keys, token), row[row >= 0].unique()
        count = min(len(expected), len(row))
        if len(found) != count or (row >= 0).sum() != count or (found >= len(expected)).any():
            return math.inf
        if count < len(expected):
            shortfall = expected.topk(count).values[-1] - expected[found].min()
            worst = max(worst, (shortfall / expected.std()).item())
    return worst
