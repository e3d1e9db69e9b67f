"""How long an exchange takes among eight H200s, in microseconds.

The tables are NCCL 2.29.2's and the fused all-reduce's times in NVIDIA's aiconfigurator
(ai-dynamo/aiconfigurator at 095f58a5). Sizes are those of the whole tensor.
"""

import bisect

from glmpatch.host.gpus import NODE_GPUS

_MIB = 2**20
# Nothing smaller is published, so both begin at the time of the smallest all-reduce.
_ALL_REDUCE = ((0, 8), (_MIB // 8, 8), (2 * _MIB, 18), (8 * _MIB, 48))
_GATHER = ((0, 8), (4 * _MIB, 41), (16 * _MIB, 67), (64 * _MIB, 206), (128 * _MIB, 380))
_STORE_LATENCY_US, _STORE_BYTES_PER_US = 5, 340_000


def all_reduce_us(size: int) -> float:
    return _interpolated(_ALL_REDUCE, size)


def gather_us(size: int) -> float:
    """Also of a reduce-scatter."""
    return _interpolated(_GATHER, size)


def all_to_all_us(size: int) -> float:
    """By stores into the peers' memory. A rank keeps its own part."""
    return _STORE_LATENCY_US + size * (1 - 1 / NODE_GPUS) / _STORE_BYTES_PER_US


def _interpolated(table: tuple[tuple[int, int], ...], size: int) -> float:
    """Beyond the table, its last slope goes on."""
    above = min(bisect.bisect(table, size, key=lambda point: point[0]), len(table) - 1)
    (low, low_us), (high, high_us) = table[above - 1 : above + 1]
    return low_us + (size - low) * (high_us - low_us) / (high - low)
