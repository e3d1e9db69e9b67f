"""Compiles kernels in other processes. They reach the trials through Triton's disk cache."""

import multiprocessing
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ProcessPoolExecutor, wait
from typing import Self

import torch

from glmpatch_kernels.launching import compile_only

Rehearsal = Callable[[], None]
"""Calls an op on meta tensors. It must pickle, and its repr must say what it compiles."""

_MOST_PROCESSES = 14


class Compiler:
    def __init__(self) -> None:
        processes = max(1, min(_MOST_PROCESSES, len(os.sched_getaffinity(0)) - 2))
        self._pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"))
        self._started: dict[str, Future[None]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def start(self, rehearsals: Iterable[Rehearsal]) -> list[Future[None]]:
        major, minor = torch.cuda.get_device_capability()
        futures = []
        for rehearsal in rehearsals:
            if (name := repr(rehearsal)) not in self._started:
                self._started[name] = self._pool.submit(_compile, 10 * major + minor, rehearsal)
            futures.append(self._started[name])
        return futures

    def finish(self, rehearsals: Iterable[Rehearsal]) -> None:
        """A failure is left for the trial to meet again and report."""
        wait(self.start(rehearsals))


def _compile(arch: int, rehearsal: Rehearsal) -> None:
    with compile_only(arch):
        rehearsal()
