"""What this GPU can do at best, measured: the floors of the benchmarks come from these."""

import torch

from glmpatch.ops.testbed.timing import graph_time_us


def bytes_per_us() -> float:
    """Of a copy of 1 GiB, counting what it reads and what it writes."""
    source = torch.rand(2**28, device="cuda")
    target = torch.empty_like(source)
    # By a kernel: in a graph, a plain copy goes to the slower copy engine.
    return 2 * source.nbytes / graph_time_us([lambda: torch.neg(source, out=target)] * 4)


def flops_per_us() -> float:
    """Of a BF16 product of random 8,192 x 8,192 matrices."""
    matrix = torch.randn(8192, 8192, device="cuda").bfloat16()
    return 2 * len(matrix) ** 3 / graph_time_us([lambda: matrix @ matrix])
