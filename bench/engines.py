"""Runs engines in processes of their own, so that each is timed while no other uses the GPU."""

import multiprocessing
import os
import pkgutil
import sys
from collections.abc import Generator, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from bench import rank
from glmpatch import envs
from glmpatch.checkpoint.configs import Config
from glmpatch.errors import GlmpatchError
from glmpatch.evaluation.benchmark.sweep import Point
from glmpatch.host.process_group import process_group

Report = dict[str, Any]
Phases = Generator[Report | None, None, None]
"""It yields None once its engine has loaded, and its report once that has been timed."""


class Job(NamedTuple):
    """`function`, as "module:name", gives `Phases` for the model's folder and `args`."""

    name: str
    point: Point
    function: str
    args: tuple[object, ...]


def run(config: Config, jobs: Sequence[Job], at_once: int = 1) -> Generator[Report, None, None]:
    """Yield each job's report. `at_once` load together, and the next one imports meanwhile."""
    variables = {envs.PLAN: str(rank.tuned_plan(config)), "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    with rank.model_folder(config) as model, ExitStack() as stack:
        children: list[_Child] = []
        for first in range(0, len(jobs), at_once):
            for job in jobs[len(children) : first + at_once + 1]:
                children.append(stack.enter_context(_Child()))
                children[-1].start(job, model, variables)
            group = children[first : first + at_once]
            for child in group:
                child.begin_phase()
            for child in group:
                child.result()
            for child in group:
                child.begin_phase()
                report = child.result()
                child.close()
                yield report


class _Child(ExitStack):
    """Closing it ends the process, and waits until the GPU is free of it."""

    def start(self, job: Job, model: Path, variables: dict[str, str]) -> None:
        self._name, (self._pipe, theirs) = job.name, multiprocessing.Pipe()
        self.enter_context(self._pipe)
        argv = [sys.executable, "-m", __name__, str(theirs.fileno())]
        env = os.environ | variables | rank.environment(job.point)
        with theirs:
            child = process_group(
                argv, env, grace_s=0, output=sys.stderr.buffer, pass_fds=[theirs.fileno()]
            )
            self._process = self.enter_context(child)
        self._pipe.send((job.function, str(model), *job.args))

    def begin_phase(self) -> None:
        with suppress(OSError):  # It has ended, as its result will show.
            self._pipe.send(None)

    def result(self) -> Any:
        while not self._pipe.poll(1) and self._process.poll() is None:
            pass
        with suppress(EOFError, OSError):
            if self._pipe.poll():  # Its own children may hold the pipe open.
                return self._pipe.recv()
        raise GlmpatchError(f"The engine {self._name} failed; its log is above.")


def _work(pipe: Connection) -> None:
    function, *args = pipe.recv()
    phases = pkgutil.resolve_name(function)(*args)
    with suppress(EOFError):
        while True:
            pipe.recv()
            pipe.send(next(phases))


if __name__ == "__main__":
    _work(Connection(int(sys.argv[1])))
