"""Provides the plan for a server that is about to start."""

import hashlib
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from glmpatch.errors import GlmpatchError
from glmpatch.ops import OPS
from glmpatch.ops.setup import Setup, obstacles
from glmpatch.patches import PATCHES
from glmpatch.patching.settings import selected
from glmpatch.plan import stalls
from glmpatch.plan.store import cache_folder, plan_paths, write_plan
from glmpatch.tuning.case import first_gpu
from glmpatch.tuning.search import say
from glmpatch.tuning.tuner import Job, current_entries, tune

# A whole node waits while a start tunes, so a failure that lasts must soon stop costing time.
RETRY_LIMIT_S = 180.0
MOST_ATTEMPTS = 3
NODE_LIMIT_S = 120.0


def plan_for(setup: Setup, skip: Collection[str] = ()) -> Path | None:
    """Tunes the ops that need it, but for `skip`, and returns a plan for all ranks to read.

    The file is a copy named by its content, so ranks agree even if someone tunes while they
    start. Returns None if there is no entry. A failure is reported and never raised: an op with
    no entry is served by stock.
    """
    try:
        job = _job(setup, skip)
        _bring_up_to_date(replace(job, ops=[op for op in job.ops if not OPS[op].exchanges]))
        # After a stall, the op's adapter declines until the user tunes.
        exchanges = [op for op in job.ops if OPS[op].exchanges and not stalls.objection(op)]
        _bring_up_to_date(replace(job, ops=exchanges, time_limit_s=NODE_LIMIT_S))
        entries, _ = current_entries(job)
        if not entries:
            return None
        name = hashlib.sha256(repr(entries).encode()).hexdigest()[:16]
        copy = cache_folder() / "served" / f"{name}.json"
        write_plan(copy, entries.values())
    except Exception as error:
        report_no_plan(error)
        return None
    return copy


def report_no_plan(error: Exception) -> None:
    cause = error if isinstance(error, GlmpatchError) else repr(error)
    say(f"no plan was prepared, so ops that have none stay stock: {cause}")


def _bring_up_to_date(job: Job) -> None:
    entries, missing = current_entries(job)
    if missing or any(job.retries(entry) for entry in entries.values()):
        try:
            limit_s = job.time_limit_s if missing else min(job.time_limit_s, RETRY_LIMIT_S)
            tune(replace(job, time_limit_s=limit_s))
        except GlmpatchError as error:
            say(f"{error}\nOps that have no plan stay stock.")
        return
    for op, entry in entries.items():
        if row := entry.unsettled:
            say(f"{op}: after {entry.attempts} attempts, a start tries no more: {row.why_stock}")


def _job(setup: Setup, skip: Collection[str]) -> Job:
    gpu = first_gpu()
    cache_format = gpu.cache_format(setup.kv_cache_dtype, setup.attention_backend)
    idle = {patch.name for patch in PATCHES if patch not in selected(PATCHES)}
    idle.update(skip, obstacles(setup, gpu.generation))
    return Job(
        gpu.name,
        setup.shape,
        cache_format or gpu.default_cache_format,
        [op for op in OPS if op not in idle],
        plan_paths(),
        world_size=setup.tensor_parallel_size,
        backends=setup.backends,
        most_attempts=MOST_ATTEMPTS,
    )
