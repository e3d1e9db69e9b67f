"""Brings a plan file up to date."""

import contextlib
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import filelock

from glmpatch.errors import GlmpatchError
from glmpatch.ops import OPS
from glmpatch.plan import Entry, NoEntry, Shape
from glmpatch.plan.entry import Key
from glmpatch.plan.store import DamagedPlanError, find, read_plan, write_plan
from glmpatch.tuning.journal import Journal
from glmpatch.tuning.search import Search, say
from glmpatch.tuning.supervisor import Supervisor, UnfinishedError
from glmpatch.tuning.whole_layers import judged

TIME_LIMIT_S = 580.0  # with the shutdown, ten minutes
_OPENER = "glmpatch.tuning.trials:open_trials"
_HANG_S = 60.0  # a call may include one cold compile
_SHUTDOWN_S = 5.0
_LAYERS_SHARE = 0.4  # of an op's time, for each op that whole layers must judge


@dataclass(frozen=True)
class Job:
    gpu_name: str
    shape: Shape
    cache_format: str
    ops: Sequence[str]
    paths: Sequence[Path]  # plans to search; the first takes new entries
    tokens: Sequence[int] | None = None  # None: each op's own counts
    force: bool = False
    log: Path | None = None  # None: beside the first plan
    time_limit_s: float = TIME_LIMIT_S
    world_size: int = 1
    backends: Mapping[str, str] = field(default_factory=dict)  # vLLM's, where the user chose one
    most_attempts: float = math.inf  # at an entry that is unsettled

    def key(self, op: str) -> Key:
        case = self.gpu_name, self.shape, self.cache_format, self.world_size, self.backends
        return Key.current(OPS[op], *case)

    def retries(self, entry: Entry) -> bool:
        return entry.unsettled is not None and entry.attempts < self.most_attempts

    def counts(self, op: str) -> list[int]:
        return sorted(set(self.tokens or OPS[op].tokens))


def log_of(plan: Path) -> Path:
    """Where every measurement for a plan is kept. The trials' output is beside it, as `.out`."""
    return _beside(plan, "journal")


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
            retried = {}
            for op, entry in entries.items():
                if job.force:
                    missing[op] = "measuring again, as asked"
                elif not {row.tokens for row in entry.rows}.issuperset(job.counts(op)):
                    missing[op] = "the plan lacks some token counts"
                elif job.retries(entry) and (row := entry.unsettled):
                    missing[op] = f"trying again, since at {row.tokens} tokens {row.reason}"
                    # Counted beforehand, because this attempt may not end.
                    retried[op] = replace(entry, attempts=entry.attempts + 1)
                    _save(plan, retried[op])
            if missing:
                entries |= _measure(job, missing, retried)
    except OSError as error:
        raise GlmpatchError(f"Tuning cannot write its files: {error}") from error
    return {op: entries[op] for op in job.ops}


def _measure(
    job: Job, reasons: Mapping[str, str], retried: Mapping[str, Entry]
) -> dict[str, Entry]:
    plan = job.paths[0]
    # Those that whole layers judge come last, and so meet the others as they will be served.
    ops = sorted((op for op in job.ops if op in reasons), key=_is_judged_in_layers)
    for op in ops:
        say(f"{op}: {reasons[op]}")
    log = job.log or log_of(plan)
    log.parent.mkdir(parents=True, exist_ok=True)
    output = _beside(log, "out")
    output.unlink(missing_ok=True)
    journal = Journal(log, resume=not job.force)
    deadline = time.monotonic() + job.time_limit_s
    supervisor = Supervisor(
        _OPENER,
        job.shape,
        job.cache_format,
        ops,
        output=output,
        deadline=deadline,
        backends=job.backends,
    )
    say(f"starting vLLM's layers on {job.gpu_name}; the time limit is {job.time_limit_s:g} s")
    entries = {}
    try:
        supervisor.start()
        for index, op in enumerate(ops):
            share = len(job.counts(op)) / sum(len(job.counts(each)) for each in ops[index:])
            seconds = (deadline - time.monotonic()) * share
            search = Search(job.key(op), job.counts(op), supervisor, journal, _HANG_S)
            if _is_judged_in_layers(op):
                entry = search.run(seconds * (1 - _LAYERS_SHARE))
                entry = judged(entry, search, _others(job, op), supervisor, journal, _HANG_S)
            else:
                entry = search.run(seconds)
            entries[op] = _mended(retried[op], entry) if op in retried else entry
            _save(plan, entries[op])
        supervisor.stop(_SHUTDOWN_S)
    except UnfinishedError as error:
        left = ", ".join(op for op in ops if op not in entries)
        raise UnfinishedError(f"{error}\nNot tuned: {left}. The next run resumes.") from error
    finally:
        supervisor.stop()
    return entries


def _mended(old: Entry, new: Entry) -> Entry:
    """Keeps the configs that were chosen before, since a retry may have had less time."""
    rows = {row.tokens: row for row in (*old.rows, *new.rows)}
    rows |= {row.tokens: row for row in old.rows if row.config}
    return replace(old, rows=tuple(rows.values()))


def _is_judged_in_layers(op: str) -> bool:
    return OPS[op].interacts or bool(OPS[op].supersedes)


def _others(job: Job, op: str) -> dict[str, Entry]:
    return current_entries(replace(job, ops=[other for other in OPS if other != op]))[0]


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
