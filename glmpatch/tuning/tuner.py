"""Brings a plan file up to date."""

import contextlib
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import IO

import filelock

from glmpatch.errors import GlmpatchError
from glmpatch.host import gpus, links
from glmpatch.ops import OPS
from glmpatch.plan import Entry, NoEntry, Row, Shape, stalls
from glmpatch.plan.entry import Key
from glmpatch.plan.store import DamagedPlanError, find, read_plan, write_plan
from glmpatch.tuning.journal import Journal
from glmpatch.tuning.pool import TrialPool, UnfinishedError
from glmpatch.tuning.search import Search, say
from glmpatch.tuning.whole_layers import judged

TIME_LIMIT_S = 580.0  # with the shutdown, ten minutes
_OPENER = "glmpatch.tuning.trials:open_trials"
_HANG_S = 60.0  # a call may include one cold compile
_SHUTDOWN_S = 5.0
_LAYERS_SHARE = 0.4  # of an op's time, for each op that whole layers must judge
# Those that gain most, in case time runs out. In the H200's plan they save a layer 32 and 22 us at
# 4 tokens, 650 us in a step with a prompt, and 14 us; each of the others saves about 3.
_FIRST = ("moe", "sparse_mla", "prompt_graph", "projections")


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
    max_attempts: float = math.inf  # at an entry that is unsettled
    deadline: float = math.inf  # a time.monotonic(), for the wait for another tuner too
    environment: Mapping[str, str] = field(default_factory=lambda: os.environ, repr=False)
    must_save: bool = True  # A start goes on with what it cannot write down.
    known: dict[str, Entry] = field(default_factory=dict)  # in memory, before the files'

    def key(self, op: str) -> Key:
        case = self.gpu_name, self.shape, self.cache_format, self.world_size, self.backends
        return Key.current(OPS[op], *case)

    def retries(self, entry: Entry) -> bool:
        return entry.unsettled is not None and entry.attempts < self.max_attempts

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
            entries[op] = job.known.get(op) or find(job.key(op), job.paths)
        except NoEntry as reason:
            missing[op] = str(reason)
    return entries, missing


def tune(job: Job) -> dict[str, Entry]:
    """Measures the ops that need it, saving each as it ends, and returns all the job's entries."""
    plan = job.paths[0]
    if os.path.exists(plan) and not plan.is_file():  # It would be moved aside as damaged.
        raise GlmpatchError(f"The plan {plan} is a folder or a device; give a file's path.")
    with _locked(job):
        # Only now, because whoever held the lock may have done the work.
        job.known.update(current_entries(replace(job, known={}))[0])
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
                _save(job, retried[op])
        for op in (op for op in job.ops if OPS[op].exchanges and stalls.objection(op)):
            missing[op] = "an earlier server stopped in it"
        if alone := {op: why for op, why in missing.items() if not OPS[op].exchanges}:
            _measure(job, alone, retried)
        if together := {op: why for op, why in missing.items() if op not in alone}:
            _measure_on_the_node(job, together, retried)
    return {op: job.known[op] for op in job.ops}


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
) -> None:
    if obstacle := node_obstacle(job.world_size):
        raise UnfinishedError(f"Not tuned: {', '.join(reasons)}, because {obstacle}.")
    begun = {}
    for op in reasons:
        # An earlier verdict is in doubt from here on, and an attempt that never ends counts too.
        rows = (
            Row(n, None, "its node trial has not ended", unsettled=True) for n in job.counts(op)
        )
        begun[op] = Entry(job.key(op), tuple(rows), retried[op].attempts if op in retried else 1)
        _save(job, begun[op])
    stalled = any(map(stalls.objection, reasons))
    _measure(replace(job, force=job.force or stalled), reasons, begun, job.world_size)


def _measure(
    job: Job, reasons: Mapping[str, str], retried: Mapping[str, Entry], ranks: int = 1
) -> None:
    left = sorted((op for op in job.ops if op in reasons), key=_urgency)
    for op in left:
        say(f"{op}: {reasons[op]}")
    log = job.log or log_of(job.paths[0])
    with _writing(job):
        log.parent.mkdir(parents=True, exist_ok=True)
        log.touch()
    journal = Journal(log, resume=not job.force)
    limit_s = max(0, min(job.time_limit_s, job.deadline - time.monotonic()))
    deadline = time.monotonic() + limit_s
    where = f"{ranks} x {job.gpu_name}" if ranks > 1 else job.gpu_name
    say(f"starting vLLM's layers on {where}; the time limit is {limit_s:.0f} s")
    opening = {
        "opener": _OPENER,
        "shape": asdict(job.shape),
        "cache_format": job.cache_format,
        "ops": list(left),
        "backends": dict(job.backends),
        "ranks": ranks,
    }
    with _output(_beside(log, "node.out" if ranks > 1 else "out")) as output:
        pool = TrialPool(opening, job.environment, output, deadline=deadline, hang_s=_HANG_S)
        try:
            pool.start()
            while left:
                op = left[0]
                share = len(job.counts(op)) / sum(len(job.counts(each)) for each in left)
                entry = _search(job, op, pool, journal, (deadline - time.monotonic()) * share)
                _save(job, _mended(retried[op], entry) if op in retried else entry)
                if not job.tokens:  # A trial of some counts need not replace the served entry.
                    with _writing(job):
                        stalls.clear(op)
                left.remove(op)
            pool.stop(_SHUTDOWN_S)
        except UnfinishedError as error:
            names = ", ".join(left)
            raise UnfinishedError(f"{error}\nNot tuned: {names}. The next run resumes.") from error
        finally:
            pool.stop()


def _search(job: Job, op: str, pool: TrialPool, journal: Journal, seconds: float) -> Entry:
    search = Search(job.key(op), job.counts(op), pool, journal)
    if not _is_judged_in_layers(op):
        return search.run(seconds)
    entry = search.run(seconds * (1 - _LAYERS_SHARE))
    return judged(entry, search, _others(job, op))


def _urgency(op: str) -> tuple[int, bool]:
    """Of the others, those that whole layers judge come last, and so meet the rest as served."""
    return _FIRST.index(op) if op in _FIRST else len(_FIRST), _is_judged_in_layers(op)


def _mended(old: Entry, new: Entry) -> Entry:
    """Keeps the configs that were chosen before, since a retry may have had less time."""
    rows = {row.tokens: row for row in (*old.rows, *new.rows)}
    rows |= {row.tokens: row for row in old.rows if row.config}
    return replace(old, rows=tuple(rows.values()))


def _is_judged_in_layers(op: str) -> bool:
    return OPS[op].interacts or (bool(OPS[op].supersedes) and not OPS[op].times_superseded)


def _others(job: Job, op: str) -> dict[str, Entry]:
    """The entries that the op meets in whole layers. A collective may be off, or absent."""
    others = [other for other in OPS if other != op and not OPS[other].exchanges]
    return current_entries(replace(job, ops=others))[0]


def _save(job: Job, entry: Entry) -> None:
    plan, job.known[entry.key.op] = job.paths[0], entry
    with _writing(job):
        try:
            kept = [other for other in read_plan(plan) if not other.key.same_case(entry.key)]
        except DamagedPlanError as error:
            kept = []
            # It may be a newer release's plan, or another file named by mistake.
            backup = plan.replace(_beside(plan, f"damaged-{time.time_ns()}"))
            say(f"{error}; it is kept as {backup}")
        write_plan(plan, [*kept, entry])


@contextlib.contextmanager
def _locked(job: Job) -> Iterator[None]:
    """Held while measuring, so that servers which start together tune once."""
    plan = job.paths[0]
    lock = filelock.FileLock(_beside(plan.resolve(), "lock"))
    with _writing(job):
        plan.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            say(f"waiting for another process that is tuning {plan}")
            try:
                lock.acquire(max(0, min(2 * TIME_LIMIT_S, job.deadline - time.monotonic())))
            except filelock.Timeout:
                raise UnfinishedError("The other tuner did not end in time.") from None
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def _writing(job: Job) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if job.must_save:
            raise GlmpatchError(f"Tuning cannot write its files: {error}") from error
        say(f"going on, but the next start will have to tune again: {error}")


@contextlib.contextmanager
def _output(path: Path) -> Iterator[IO[bytes]]:
    """It is in memory until the end, since a full disk would make the trials' prints fail."""
    with open(os.memfd_create("trials"), "r+b", buffering=0) as file:
        try:
            yield file
        finally:
            file.seek(0)
            with contextlib.suppress(OSError):
                path.write_bytes(file.read())


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f"{path.name}.{suffix}")
