"""Provides the plan for a server that is about to start."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from glmpatch.errors import GlmpatchError
from glmpatch.patches import PATCHES
from glmpatch.patching.settings import selected
from glmpatch.plan import OPS, Shape
from glmpatch.plan.store import cache_folder, plan_paths, write_plan
from glmpatch.serving.flags import Flag, flags_of, integer, value_of
from glmpatch.tuning.case import first_gpu, read_model_config
from glmpatch.tuning.search import say
from glmpatch.tuning.tuner import Job, current_entries, tune


def ensure_plan(model_folder: Path, vllm_argv: Sequence[str]) -> Path | None:
    """Tunes the ops that have no current entry, and returns a plan for all ranks to read.

    The file is a copy named by its content, so ranks agree even if someone tunes while they
    start. Returns None if there is no entry. A failure is reported and never raised: an op with
    no entry is served by stock.
    """
    try:
        job = _job(model_folder, vllm_argv)
        entries, missing = current_entries(job)
        if missing:
            try:
                tune(replace(job, ops=list(missing)))
            except GlmpatchError as error:
                say(f"{error}\nOps that have no plan stay stock.")
            entries, _ = current_entries(job)
        if not entries:
            return None
        name = hashlib.sha256(repr(entries).encode()).hexdigest()[:16]
        copy = cache_folder() / "served" / f"{name}.json"
        write_plan(copy, entries.values())
    except Exception as error:
        cause = error if isinstance(error, GlmpatchError) else repr(error)
        say(f"no plan was prepared, so ops that have none stay stock: {cause}")
        return None
    return copy


def _job(model_folder: Path, vllm_argv: Sequence[str]) -> Job:
    flags = flags_of(vllm_argv)
    ranks = integer(flags, "--tensor-parallel-size", 1)
    gpu = first_gpu()
    shape = Shape.from_config(read_model_config(model_folder), ranks)
    cache_format = gpu.cache_format(value_of(flags, "--kv-cache-dtype") or "auto", _backend(flags))
    disabled = {patch.name for patch in PATCHES if patch not in selected(PATCHES)}
    ops = [
        name
        for name, op in OPS.items()
        if name not in disabled and (cache_format or not op.reads_cache)
    ]
    return Job(gpu.name, shape, cache_format or gpu.default_cache_format, ops, plan_paths())


def _backend(flags: Sequence[Flag]) -> str:
    """vLLM has three ways to name the attention backend."""
    return (
        value_of(flags, "--attention-backend")
        or value_of(flags, "--attention-config.backend")
        or json.loads(value_of(flags, "--attention-config") or "{}").get("backend")
        or "auto"
    )
