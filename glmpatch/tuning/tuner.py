"""Brings a plan file up to date."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import filelock

from glmpatch.errors import GlmpatchError
from glmpatch.plan import OPS, Entry, NoEntry, Shape
from glmpatch.plan.entry import Key
from glmpatch.plan.store import DamagedPlanError, find, read_plan, write_plan
from glmpatch.tuning.journal import Journal
from glmpatch.tuning.search import Search, say
from glmpatch.tuning.supervisor import Supervisor, UnfinishedError

TIME_LIMIT_S = 580.0  # with the shutdown, ten minutes
_OPENER = "glmpatch.tuning.trials:open_trials"
_HANG_S = 60.0  # a call may include one cold compile
_SHUTDOWN_S = 5.0


@dataclass(frozen=True)
class Job:
    gpu_name: str
    shape: Shape
    cache_format: str
    ops: Sequence[str]
    paths: Sequence[Path]  # plans to search; the first takes new entries
    tokens: Sequence[int] | None = None  # None: each op's own counts
    force: bool = False
    log: Path | None = None  # keeps the journal, at this path
    time_limit_s: float = TIME_LIMIT_S

    def key(self, op: str) -> Key:
        return Key.current(OPS[op], self.gpu_name, self.shape, self.cache_format)

    def counts(self, op: str) -> list[int]:
        return sorted(set(self.tokens or OPS[op].tokens))


def current_entries(job: Job) -> tuple[dict[str, Entry], dict[str, str]]:
    """The job's ops that have a current entry; and for each of the others, why it has none."""
    entries, missing = {}, {}
    for op in job.ops:
        try:
            entries[op] = find(job.key(op), job.paths)
        except NoEntry as reason:
            missing[op] = str(reason)
    return entries, missing


def tune(job: Job) -> dict[str, Entry]:
    """Measures the ops that need it, saving each as it ends, and returns all the job's entries."""
    plan = job.paths[0]
    if os.path.exists(plan) and not plan.is_file():  # It would be moved aside as damaged.
        raise GlmpatchError(f"The plan {plan} is a folder or a device; give a file's path.")
    try:
        with _locked(plan):
            # Only now, because whoever held the lock may have done the work.
            entries, missing = current_entries(job)
            for op, entry in entries.items():
                if job.force:
                    missing[op] = "measuring again, as asked"
                elif not {row.tokens for row in entry.rows}.issuperset(job.counts(op)):
                    missing[op] = "the plan lacks some token counts"
            if missing:
                entries |= _measure(job, missing)
    except OSError as error:
        raise GlmpatchError(f"Tuning cannot write its files: {error}") from error
    return {op: entries[op] for op in job.ops}


def _measure(job: Job, reasons: Mapping[str, str]) -> dict[str, Entry]:
    plan = job.paths[0]
    ops = [op for op in job.ops if op in reasons]
    for op in ops:
        say(f"{op}: {reasons[op]}")
    log = job.log or _beside(plan, "journal")
    log.parent.mkdir(parents=True, exist_ok=True)
    output = _beside(log, "out")
    journal = Journal(log, resume=not job.force)
    deadline = time.monotonic() + job.time_limit_s
    supervisor = Supervisor(
        _OPENER, job.shape, job.cache_format, ops, output=output, deadline=deadline
    )
    say(f"starting vLLM's layers on {job.gpu_name}; the time limit is {job.time_limit_s:g} s")
    entries = {}
    try:
        supervisor.start()
        for index, op in enumerate(ops):
            seconds = (deadline - time.monotonic()) / (len(ops) - index)
            search = Search(job.key(op), job.counts(op), supervisor, journal, _HANG_S)
            entries[op] = search.run(seconds)
            _save(plan, entries[op])
        supervisor.stop(_SHUTDOWN_S)
    except UnfinishedError as error:
        left = ", ".join(op for op in ops if op not in entries)
        raise UnfinishedError(f"{error}\nNot tuned: {left}. The next run resumes.") from error
    finally:
        supervisor.stop()
    if job.log is None:
        log.unlink()
        output.unlink()
    return entries


def _save(plan: Path, entry: Entry) -> None:
    try:
        kept = [other for other in read_plan(plan) if not other.key.same_case(entry.key)]
    except DamagedPlanError as error:
        kept = []
        # It may be a newer release's plan, or another file named by mistake.
        backup = plan.replace(_beside(plan, f"damaged-{time.time_ns()}"))
        say(f"{error}; it is kept as {backup}")
    write_plan(plan, [*kept, entry])


@contextlib.contextmanager
def _locked(plan: Path) -> Iterator[None]:
    """Held while measuring, so that servers which start together tune once."""
    plan.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(_beside(plan.resolve(), "lock"))
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        say(f"waiting for another process that is tuning {plan}")
        lock.acquire(timeout=2 * TIME_LIMIT_S)
    try:
        yield
    finally:
        lock.release()


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f"{path.name}.{suffix}")
