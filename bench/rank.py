"""What the benchmarks on `rank`, one TP=8 rank with generated weights, have in common."""

import argparse
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bench import recording
from glmpatch import envs
from glmpatch.checkpoint import configs, generated
from glmpatch.errors import GlmpatchError
from glmpatch.evaluation.benchmark import sweep
from glmpatch.host.gpus import is_blackwell
from glmpatch.ops import OPS
from glmpatch.ops.setup import Setup
from glmpatch.ops.testbed import one_rank
from glmpatch.patches import PATCHES
from glmpatch.patching.settings import selected
from glmpatch.plan.store import cache_folder, write_plan
from glmpatch.serving.memory import token_bytes
from glmpatch.tuning.startup import entries_for

OURS = "glmpatch"
STOCK = {envs.PATCHING: "off"}
PATCHED = {envs.PATCHING: "on"}
CONFIG = configs.model_config("rank")
LAYERS = CONFIG["num_hidden_layers"]
WORKER = "bench.worker.BenchmarkWorker"


def parser(description: str | None) -> argparse.ArgumentParser:
    result = recording.parser(description)
    add = result.add_argument
    add("--together", action="store_true", help="load all variants at once: the GPU must hold them")
    add("--layers", type=int, default=LAYERS, metavar="N", help="fewer, to try things out")
    return result


def results_name(benchmark: str, layers: int) -> str:
    """A shallow model's rows never replace those of the whole one."""
    return benchmark if layers == LAYERS else f"{benchmark}-{layers}-layers"


@contextmanager
def model_folder(config: configs.Config) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        generated.write_folder(model := Path(scratch, "rank"), config)
        yield model


def tuned_plan(config: configs.Config) -> Path:
    """Call it before any engine starts: kernels that are timed beside one give a false plan."""
    ops = [patch.name for patch in selected(PATCHES) if patch.name in OPS]
    if not (entries := entries_for(Setup(config, 1), ops, os.environ)):
        raise GlmpatchError("There is no plan for this GPU, so the patched side would be stock.")
    write_plan(plan := cache_folder() / "bench-plan.json", entries.values())
    return plan


def engine_args(config: configs.Config, cache_tokens: int | None, **options: Any) -> dict[str, Any]:
    """As `one_rank.engine_args`. On Blackwell, stock is at its best with its own draft kernels."""
    cache_bytes = cache_tokens and cache_tokens * token_bytes(config)
    options = {"cache_bytes": cache_bytes, "triton_drafts": not is_blackwell()} | options
    return one_rank.engine_args(**options)


def as_flags(arguments: Mapping[str, Any]) -> dict[str, str]:
    """The same arguments as a point, which `sweep.arguments` turns into the launcher's words."""
    return {
        name.replace("_", "-"): value if isinstance(value, str) else json.dumps(value)
        for name, value in arguments.items()
        if value is not None
    }


def environment(point: sweep.Point) -> dict[str, str]:
    """The variables of a child with these settings, in which `bench` can be imported."""
    path = [str(recording.ROOT), os.environ.get("PYTHONPATH", "")]
    return sweep.environment(point) | {"PYTHONPATH": os.pathsep.join(filter(None, path))}
