"""Timing in a CUDA graph."""

import functools
import statistics
from collections.abc import Callable, Sequence

import torch

_SAMPLES = 7
_SAMPLE_US = 1000.0
_LEAST_L2_BYTES = 2**26


def cold_bytes() -> int:
    """What must be read between two reads of a byte, so that the second finds it gone from L2."""
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    return 3 * max(properties.L2_cache_size, _LEAST_L2_BYTES)


@functools.cache
def _capture_context() -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """A stream, and a graph that keeps one memory pool alive for all the others to share."""
    stream, keeper = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(keeper, stream=stream):
        torch.zeros(1, device="cuda")
    return stream, keeper


# vLLM captures in this mode, and torch then refuses to update the generator's state outside it.
@torch.inference_mode()
def graph_time_us(calls: Sequence[Callable[[], object]], warm_up: int = 1) -> float:
    """The median time of one of `calls`, which should together read `cold_bytes()`.

    The first `warm_up` calls run once beforehand, to compile and allocate.
    """
    stream, keeper = _capture_context()
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for call in calls[:warm_up]:
            call()
        # Not torch.cuda.graph, which spends longer collecting garbage than we do measuring.
        graph.capture_begin(keeper.pool())
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()

        def replay_us(times: int) -> float:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()  # keeps the GPU busy while the host queues the rest
            start.record()
            for _ in range(times):
                graph.replay()
            end.record()
            end.synchronize()
            return start.elapsed_time(end) * 1e3 / times

        first = replay_us(1)
        times = max(1, round(_SAMPLE_US / first))
        samples = _SAMPLES if first < 3 * _SAMPLE_US else 3
        return statistics.median(replay_us(times) for _ in range(samples)) / len(calls)
