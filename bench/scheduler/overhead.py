"""What the patches add to the engine's time in a step, with 256 running and 1,000 waiting."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
from vllm.v1.core.sched.async_scheduler import AsyncScheduler

from bench.scheduler.simulation import Engine, only_patches
from bench.scheduler.workloads import Setting, Trace
from glmpatch.patches.scheduler import SCHEDULER_PATCHES
from glmpatch.patches.scheduler.adapter import SteeredScheduler

_RUNS = 3
# What each call of the engine runs of ours. The per-request hook is left out: it stands in for a
# method of vLLM's that does more.
_CALLS = {
    "schedule": ("schedule", "_update_after_schedule"),
    "update_from_output": ("update_from_output",),
}


def measure_overhead() -> Iterator[dict[str, Any]]:
    """A row for each call, with no seat free and with 32. Times are CPU microseconds."""
    for seats in (0, 32):
        runs = [_time_calls(_crowded(seats)) for _ in range(_RUNS)]
        for call in _CALLS:
            ours, whole = np.concatenate([run[call] for run in runs], axis=1)
            yield {
                "case": f"scheduler_overhead/{call}/free_seats{seats}",
                "what": "CPU time that the patches add to one call of vLLM's scheduler",
                "added_median_us": round(float(np.median(ours)), 1),
                "added_mean_us": round(float(ours.mean()), 1),
                "whole_call_median_us": round(float(np.median(whole)), 1),
                "calls": len(ours),
            }


def _time_calls(engine: Engine) -> dict[str, Any]:
    """By call, an array [2, calls]: our share, and the whole."""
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
        result[call] = np.array([np.sum(ours, axis=0), times[SteeredScheduler, call]])
    return result


def _crowded(free_seats: int) -> Engine:
    """Streams and a long prefill, so that every policy has work in every step."""
    patches = tuple(patch.name for patch in SCHEDULER_PATCHES)
    seats = 256 + free_seats
    with only_patches(patches):
        setting = Setting(patches, drafts=3, passing_share="0.75")
        engine = Engine(setting, blocks=20_000, dense=True, max_num_seqs=seats)
    for index in range(255):
        engine.add(Trace(index, 16, 50_000))
    for _ in range(50):
        engine.step()
    engine.add(Trace(0, 65_536, 1))
    engine.step()
    for index in range(1000):  # Each free seat has a prompt to weigh, which is too long to pass.
        engine.add(Trace(index, 20_000 if index < free_seats else 100, 1))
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
