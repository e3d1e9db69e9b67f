"""The plan for a server, from its arguments."""

import json
from collections.abc import Sequence
from pathlib import Path

from glmpatch.ops.setup import Setup
from glmpatch.serving.flags import Flag, flags_of, integer, value_of
from glmpatch.tuning.case import read_model_config
from glmpatch.tuning.startup import plan_for, report_no_plan


def ensure_plan(model_folder: Path, vllm_argv: Sequence[str]) -> Path | None:
    """`plan_for` the server that these arguments start. A failure is reported and never raised."""
    try:
        flags = flags_of(vllm_argv)
        setup = Setup(
            read_model_config(model_folder),
            integer(flags, "--tensor-parallel-size", 1),
            value_of(flags, "--kv-cache-dtype") or "auto",
            _backend(flags, "--attention-backend", "--attention-config", "backend"),
            _backend(flags, "--moe-backend", "--kernel-config", "moe_backend"),
        )
    except Exception as error:
        report_no_plan(error)
        return None
    return plan_for(setup)


def _backend(flags: Sequence[Flag], option: str, config: str, key: str) -> str:
    """vLLM has three ways to name a backend."""
    return (
        value_of(flags, option)
        or value_of(flags, f"{config}.{key}")
        or json.loads(value_of(flags, config) or "{}").get(key)
        or "auto"
    )
