"""Hooks that stay on with GLMPATCH=off. They change nothing that vLLM computes."""

from __future__ import annotations

import os
from collections.abc import Callable

from glmpatch import envs
from glmpatch.patching.record import Patch, Target

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_WORKER, _PHASES = "vllm.v1.worker.gpu_worker", "glmpatch.patching.blame"

LOADER = Patch(
    name="loader",
    reason="Lets vLLM load a synthetic checkpoint whose weights are made on the GPU.",
    targets=(
        Target(
            "vllm.model_executor.model_loader",
            "get_model_loader_cls",
            ("load_config",),
            f"{__name__}:_register_loader",
        ),
    ),
    remove_when="No benchmark needs a full-depth model without its files.",
)

RECEIPTS = Patch(
    name="receipts",
    reason="Has each process of a server report its phases, and what the patches did.",
    targets=(
        Target(
            "vllm.engine.arg_utils",
            "EngineArgs.create_engine_config",
            ("usage_context", "headless"),
            f"{_PHASES}:configuring",
        ),
        Target(_WORKER, "Worker.init_device", (), f"{_PHASES}:setting_up"),
        Target(_WORKER, "Worker.load_model", ("load_dummy_weights",), f"{_PHASES}:loading"),
        Target(_WORKER, "Worker.determine_available_memory", (), f"{_PHASES}:profiling"),
        Target(
            _WORKER, "Worker.initialize_from_config", ("kv_cache_config",), f"{_PHASES}:profiling"
        ),
        Target(
            "vllm.v1.worker.gpu.model_runner",
            "GPUModelRunner.capture_model",
            ("profile_only",),
            f"{_PHASES}:capturing",
        ),
        Target(
            _WORKER,
            "Worker.compile_or_warm_up_model",
            ("self",),
            "glmpatch.patching.receipt_reports:after_warm_up",
        ),
        Target(
            "vllm.v1.engine.core",
            "EngineCore.__init__",
            (
                "self",
                "vllm_config",
                "executor_class",
                "collect_stats",
                "executor_fail_callback",
                "include_finished_set",
            ),
            "glmpatch.patching.receipt_reports:after_engine_start",
        ),
        Target(
            "vllm.renderers.base",
            "BaseRenderer.warmup",
            ("self", "chat_params"),
            "glmpatch.patching.receipt_reports:after_api_warm_up",
        ),
    ),
    remove_when="No patch is left.",
)


def hooks() -> tuple[Patch, ...]:
    return (LOADER, RECEIPTS) if os.environ.get(envs.RECEIPTS) else (LOADER,)


def _register_loader(original: Callable[..., Any]) -> Callable[..., Any]:
    from glmpatch.checkpoint import generated

    generated.register()
    return original
