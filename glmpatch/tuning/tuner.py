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
from glmpatch.host import gpus, links
from glmpatch.ops import OPS
from glmpatch.plan import Entry, NoEntry, Row, Shape, stalls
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
            for op in (op for op in job.ops if OPS[op].exchanges and stalls.objection(op)):
                missing[op] = "an earlier server stopped in it"
            if alone := {op: why for op, why in missing.items() if not OPS[op].exchanges}:
                entries |= _measure(job, alone, retried)
            if together := {op: why for op, why in missing.items() if op not in alone}:
                entries |= _measure_on_the_node(job, together, retried)
    except OSError as error:
        raise GlmpatchError(f"Tuning cannot write its files: {error}") from error
    return {op: entries[op] for op in job.ops}


def node_obstacle(ranks: int) -> str | None:
    """Why ops that exchange data cannot be tried on this machine."""
    if ranks == 1:
        return "one rank has nothing to exchange"
    if (present := len(gpus.visible_gpus())) < ranks:
        return f"the node trial needs {ranks} GPUs, and CUDA shows {present}"
    if not (node := links.links()).all_joined:
        return f"the node trial needs NVLink between all GPUs, and NVML shows {node.topology}"
    return None


def _measure_on_the_node(
    job: Job, reasons: Mapping[str, str], retried: Mapping[str, Entry]
) -> dict[str, Entry]:
    if obstacle := node_obstacle(job.world_size):
        raise UnfinishedError(f"Not tuned: {', '.join(reasons)}, because {obstacle}.")
    begun = {}
    for op in reasons:
        # An earlier verdict is in doubt from here on, and an attempt that never ends counts too.
        rows = (
            Row(n, None, "its node trial has not ended", unsettled=True) for n in job.counts(op)
        )
        begun[op] = Entry(job.key(op), tuple(rows), retried[op].attempts if op in retried else 1)
        _save(job.paths[0], begun[op])
    stalled = any(map(stalls.objection, reasons))
    return _measure(replace(job, force=job.force or stalled), reasons, begun, job.world_size)


def _measure(
    job: Job, reasons: Mapping[str, str], retried: Mapping[str, Entry], ranks: int = 1
) -> dict[str, Entry]:
    plan = job.paths[0]
    # Those that whole layers judge come last, and so meet the others as they will be served.
    ops = sorted((op for op in job.ops if op in reasons), key=_is_judged_in_layers)
    for op in ops:
        say(f"{op}: {reasons[op]}")
    log = job.log or log_of(plan)
    log.parent.mkdir(parents=True, exist_ok=True)
    output = _beside(log, "node.out" if ranks > 1 else "out")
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
        ranks=ranks,
    )
    where = f"{ranks} x {job.gpu_name}" if ranks > 1 else job.gpu_name
    say(f"starting vLLM's layers on {where}; the time limit is {job.time_limit_s:g} s")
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
            if not job.tokens:  # A trial of some counts need not replace the entry that is served.
                stalls.clear(op)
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
    return OPS[op].interacts or (bool(OPS[op].supersedes) and not OPS[op].times_superseded)


def _others(job: Job, op: str) -> dict[str, Entry]:
    """The entries that the op meets in whole layers. An exchange may be switched off, or absent."""
    others = [other for other in OPS if other != op and not OPS[other].exchanges]
    return current_entries(replace(job, ops=others))[0]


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
