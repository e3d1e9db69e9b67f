"""What the patches add to the engine's time in a step, with 256 running and 1,000 waiting."""

import contextlib
import statistics
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
from vllm.v1.core.sched.async_scheduler import AsyncScheduler

from bench.scheduler.simulation import Engine, only_patches
from bench.scheduler.workloads import Setting, Trace
from glmpatch.patches.scheduler import SteeredScheduler
from glmpatch.patches.scheduler_records import SCHEDULER_PATCHES

# What each call of the engine runs of ours. The per-request hook is left out: it stands in for a
# method of vLLM's that does more.
_CALLS = {
    "schedule": ("schedule", "_update_after_schedule"),
    "update_from_output": ("update_from_output",),
}


def measure_overhead() -> dict[str, tuple[float, float]]:
    """Median microseconds of CPU time by call: our share, and the whole."""
    engine = _crowded()
    with contextlib.ExitStack() as stack:
        times = {
            (owner, method): stack.enter_context(_timed(owner, method))
            for owner in (SteeredScheduler, AsyncScheduler)
            for methods in _CALLS.values()
            for method in methods
        }
        while engine.scheduler.get_request_counts() == (256, 1000):
            engine.step()
    result = {}
    for call, methods in _CALLS.items():
        ours = [np.subtract(times[SteeredScheduler, m], times[AsyncScheduler, m]) for m in methods]
        whole = statistics.median(times[SteeredScheduler, call])
        result[call] = float(np.median(np.sum(ours, axis=0))), whole
    return result


def _crowded() -> Engine:
    """255 streams and one long prefill, so that every policy has work in every step."""
    patches = tuple(patch.name for patch in SCHEDULER_PATCHES)
    with only_patches(patches):
        engine = Engine(Setting(patches, drafts=3), blocks=20_000, max_num_seqs=256)
    for index in range(255):
        engine.add(Trace(index, 16, 50_000))
    for _ in range(50):
        engine.step()
    engine.add(Trace(0, 65_536, 1))
    engine.step()
    for index in range(1000):
        engine.add(Trace(index, 100 + index, 1))
    return engine


@contextlib.contextmanager
def _timed(owner: type, name: str) -> Iterator[list[float]]:
    method, times = getattr(owner, name), []

    def timed(*args: Any) -> Any:
        start = time.thread_time()
        result = method(*args)
        times.append((time.thread_time() - start) * 1e6)
        return result

    with mock.patch.object(owner, name, timed):
        yield times
