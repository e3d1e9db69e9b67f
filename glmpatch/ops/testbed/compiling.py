"""Compiles kernels in other processes. They reach the trials through Triton's disk cache."""

import functools
import multiprocessing
import os
from collections.abc import Iterable
from concurrent.futures import Future, ProcessPoolExecutor, wait
from typing import Self

from triton.runtime import driver

from glmpatch_kernels.launching import compile_only

Rehearsal = functools.partial[None]
"""Calls an op on meta tensors. It must pickle, and its repr must say what it compiles."""

_MOST_PROCESSES = 14


def arch() -> int:
    """The chip that kernels are compiled for, such as 100. `compile_only` sets it without one."""
    return int(driver.active.get_current_target().arch)


def together(*rehearsals: Rehearsal) -> Rehearsal:
    return functools.partial(_rehearse_all, *rehearsals)


def _rehearse_all(*rehearsals: Rehearsal) -> None:
    for rehearsal in rehearsals:
        rehearsal()


class Compiler:
    """One that `is_idle` starts nothing: of several ranks, the first compiles for all."""

    def __init__(self, *, is_idle: bool = False) -> None:
        self._is_idle = is_idle
        processes = max(1, min(_MOST_PROCESSES, len(os.sched_getaffinity(0)) - 2))
        self._pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"))
        self._started: dict[str, Future[None]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def start(self, rehearsals: Iterable[Rehearsal]) -> list[Future[None]]:
        target, futures = arch(), []
        for rehearsal in () if self._is_idle else rehearsals:
            if (name := repr(rehearsal)) not in self._started:
                self._started[name] = self._pool.submit(_compile, target, rehearsal)
            futures.append(self._started[name])
        return futures

    def finish(self, rehearsals: Iterable[Rehearsal]) -> None:
        """A failure is left for the trial to meet again and report."""
        wait(self.start(rehearsals))


def _compile(target: int, rehearsal: Rehearsal) -> None:
    with compile_only(target):
        rehearsal()
