"""Timing in a CUDA graph, and outside one."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import torch

_SAMPLES = 7
_SAMPLE_US = 1000.0
_CYCLES_PER_US, _LEAST_HOLD_US = 2000, 10_000
_MIN_L2_BYTES = 2**26


def cold_bytes() -> int:
    """What must be read between two reads of a byte, so that the second finds it gone from L2."""
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    return 3 * max(properties.L2_cache_size, _MIN_L2_BYTES)


def hold(time_us: float) -> None:
    """Keeps the stream busy for about so long, with one thread."""
    torch.cuda._sleep(round(time_us * _CYCLES_PER_US))


@functools.cache
@torch.inference_mode()
def _capture_context() -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """A stream, and a graph that keeps one memory pool alive for all the others to share."""
    stream, keeper = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(keeper, stream=stream):
        torch.zeros(1, device="cuda")
    return stream, keeper


@contextlib.contextmanager
def _captured(
    calls: Sequence[Callable[[], object]], warm_up: int
) -> Iterator[torch.cuda.CUDAGraph]:
    stream, keeper = _capture_context()
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    # vLLM captures in this mode, and torch then refuses to update the generator's state outside it.
    with torch.inference_mode(), torch.cuda.stream(stream):
        for call in calls[:warm_up]:
            call()
        # Not torch.cuda.graph, which spends longer collecting garbage than we do measuring.
        graph.capture_begin(keeper.pool())
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
        yield graph
        stream.synchronize()


def replay(call: Callable[[], object], times: int) -> None:
    """Runs `call` from a graph. Its kernels must have run before."""
    with _captured([call], warm_up=0) as graph:
        for _ in range(times):
            graph.replay()


def graph_time_us(calls: Sequence[Callable[[], object]], warm_up: int = 1) -> float:
    """The median time of one of `calls`, which should together read `cold_bytes()`.

    The first `warm_up` calls run once beforehand, to compile and allocate.
    """
    with _captured(calls, warm_up) as graph:

        def replay_us(times: int) -> float:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()  # keeps the GPU busy while the host queues the rest
            start.record()
            for _ in range(times):
                graph.replay()
            end.record()
            end.synchronize()
            return start.elapsed_time(end) * 1e3 / times

        first = _slowest(replay_us(1))
        times = max(1, round(_SAMPLE_US / first))
        samples = _SAMPLES if first < 3 * _SAMPLE_US else 3
        return statistics.median(replay_us(times) for _ in range(samples)) / len(calls)


def eager_times_us(calls: Sequence[Callable[[], object]]) -> tuple[float, float]:
    """The host's time for one of `calls`, and the GPU's if it never has to wait for the host."""
    host: list[float] = []
    gpu = []
    for _ in range(_SAMPLES):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The GPU waits until the host has queued them all. The first call may have compiled.
        hold_us = max(_LEAST_HOLD_US, 1.5 * min(host[1:], default=0))
        hold(hold_us)
        start.record()
        began = time.perf_counter()
        for call in calls:
            call()
        host.append((time.perf_counter() - began) * 1e6)
        end.record()
        end.synchronize()
        gpu.append(start.elapsed_time(end) * 1e3)
    return min(host) / len(calls), min(gpu) / len(calls)


def _slowest(time_us: float) -> float:
    """Ranks that exchange data must replay equally often."""
    if not torch.distributed.is_initialized() or torch.distributed.get_world_size() == 1:
        return time_us
    from glmpatch.ops.adoption import from_every_rank  # vLLM, which only an engine's ranks have

    return max(from_every_rank(time_us))
