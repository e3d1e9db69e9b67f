"""What a step of `rank` costs on an H200 with glmpatch's kernels. The simulation's GPU.

Only the tables' points were measured.
"""

import functools

import numpy as np

DRAFT_S = 0.3e-3  # for each draft position: step/mtp5_b1 less step/b6, over five
PREFILL_S = 0.043  # the host's time for a step with a prefill, whose attention has no graph
LARGEST_DECODE = 192  # tokens: 32 requests with 5 drafts

# Microseconds a layer, by tokens: from bench/results/layers-h200.json and the shipped H200 plan.
_MOE = {1: 18.6, 6: 51.2, 32: 146.6, 96: 224.1, 512: 305.8, 8192: 1993.0}
_OUR_ATTENTION = {1: 6.0, 6: 9.1, 32: 21.3, 96: 48.9, 256: 104.1, 768: 252.1}
_STOCK_ATTENTION = {256: 242.3, 768: 693.8}
_STOCK_ATTENTION_FROM = 1024
# Microseconds a step: what the layers above leave of `bench.step`'s times with stock's indexer.
_REST = {1: 3430, 6: 3290, 32: 4660, 96: 6570, 8192: 87_300}
_INDEXER = 3.4e-4  # microseconds for each key that a token scores; from stock on an H100
_SERVED = 1.045  # a real server's steps of 960 tokens, over the sum of the above


def seconds(tokens: int, padded: int, scored: int) -> float:
    served = _SERVED if LARGEST_DECODE < tokens < _STOCK_ATTENTION_FROM else 1
    return served * (_without_indexer(tokens, padded) + _INDEXER * scored) / 1e6


@functools.cache
def _without_indexer(tokens: int, padded: int) -> float:
    """Attention runs outside the graph, so it alone is spared the padding."""
    attention = _OUR_ATTENTION if tokens < _STOCK_ATTENTION_FROM else _STOCK_ATTENTION
    return 75 * _at(_MOE, padded) + 78 * _at(attention, tokens) + _at(_REST, padded)


def _at(table: dict[int, float] | dict[int, int], tokens: int) -> float:
    """Straight lines between the points. The last line goes on."""
    sizes, costs = list(table), list(table.values())
    slope = (costs[-1] - costs[-2]) / (sizes[-1] - sizes[-2])
    return float(np.interp(tokens, sizes, costs)) + slope * max(tokens - sizes[-1], 0)
