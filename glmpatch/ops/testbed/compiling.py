"""Compiles kernels in other processes. They reach the trials through Triton's disk cache."""

import functools
import multiprocessing
import os
from collections.abc import Iterable
from concurrent.futures import Future, ProcessPoolExecutor, wait
from typing import Self

from triton.runtime import driver

from glmpatch.errors import printable
from glmpatch_kernels.launching import compile_only

Rehearsal = functools.partial[None]
"""Calls an op on meta tensors. It must pickle, and its repr must say what it compiles."""

_MAX_PROCESSES = 14


def arch() -> int:
    """The chip that kernels are compiled for, such as 100. `compile_only` sets it without one."""
    return int(driver.active.get_current_target().arch)


def together(*rehearsals: Rehearsal) -> Rehearsal:
    return functools.partial(_rehearse_all, *rehearsals)


def _rehearse_all(*rehearsals: Rehearsal) -> None:
    for rehearsal in rehearsals:
        rehearsal()


class Compiler:
    """One that `is_idle` starts nothing: of several ranks, the first compiles for all.

    One that `has_no_gpu` takes every core, and forks, so that it compiles with this one's imports.
    """

    def __init__(self, *, is_idle: bool = False, has_no_gpu: bool = False) -> None:
        self._is_idle = is_idle
        cores = len(os.sched_getaffinity(0)) - (0 if has_no_gpu else 2)
        context = multiprocessing.get_context("fork" if has_no_gpu else "spawn")
        self._pool = ProcessPoolExecutor(max(1, min(_MAX_PROCESSES, cores)), context)
        self._started: dict[str, tuple[Rehearsal, Future[str | None]]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def start(self, rehearsals: Iterable[Rehearsal]) -> list[Future[str | None]]:
        """Each result is None, or why that one does not compile."""
        target, futures = arch(), []
        for rehearsal in () if self._is_idle else rehearsals:
            if (name := repr(rehearsal)) not in self._started:
                self._started[name] = rehearsal, self._pool.submit(_compile, target, rehearsal)
            futures.append(self._started[name][1])
        return futures

    def finish(self, rehearsals: Iterable[Rehearsal]) -> None:
        """These pass the others in the queue. A failure is left for the trial to meet again."""
        queued = [name for name, (_, future) in self._started.items() if future.cancel()]
        others = [self._started.pop(name)[0] for name in queued]
        wanted = self.start(rehearsals)
        self.start(others)
        wait(wanted)


def _compile(target: int, rehearsal: Rehearsal) -> str | None:
    try:
        with compile_only(target):
            rehearsal()
    except Exception as error:
        # A compiler's message starts with the source, and ends with the cause.
        return f"{type(error).__name__}: {printable(str(error).strip()[-300:])}"
    return None
