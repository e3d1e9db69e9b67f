"""Provides the plan for a server that is about to start."""

import argparse
import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from glmpatch.errors import GlmpatchError
from glmpatch.patches import PATCHES
from glmpatch.patching.settings import selected
from glmpatch.plan import OPS, Shape
from glmpatch.plan.store import cache_folder, plan_paths, write_plan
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
    options = _parse(vllm_argv)
    gpu = first_gpu()
    shape = Shape.from_config(read_model_config(model_folder), options.tensor_parallel_size)
    backend = options.attention_backend or options.attention_config.get("backend") or "auto"
    cache_format = gpu.cache_format(options.kv_cache_dtype, backend)
    disabled = {patch.name for patch in PATCHES if patch not in selected(PATCHES)}
    ops = [
        name
        for name, op in OPS.items()
        if name not in disabled and (cache_format or not op.reads_cache)
    ]
    return Job(gpu.name, shape, cache_format or gpu.default_cache_format, ops, plan_paths())


def _parse(vllm_argv: Sequence[str]) -> argparse.Namespace:
    """Reads the few options that matter. vLLM's own parser would import torch."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)

    def add(*flags: str, **settings: Any) -> None:
        spellings = {f"--{flag[2:].replace('-', '_')}" for flag in flags if flag.startswith("--")}
        parser.add_argument(*flags, *sorted(spellings), **settings)

    add("--tensor-parallel-size", "-tp", type=int, default=1)
    add("--kv-cache-dtype", default="auto")
    add("--attention-backend", "--attention-config.backend", "-ac.backend")
    add("--attention-config", "-ac", type=json.loads, default={})
    return parser.parse_known_args(vllm_argv)[0]
