"""Runs real batches through each patch that replays or reshapes a step, and through stock's path.

A patch joins with one entry in `checks.CHECKS`.
"""

from glmpatch.patching.features import Feature
from glmpatch.patching.record import Patch, Target

START_CHECK = Patch(
    name="start_check",
    reason="Compares each patch that replays or reshapes a step with stock, before serving.",
    targets=(
        # vLLM's last act of warming up. The cache is sized afterwards, from what is then free.
        Target(
            "vllm.v1.worker.gpu_worker",
            "Worker._maybe_activate_jit_monitor",
            ("self",),
            f"{__name__}.adapter:check_before_serving",
        ),
        Target("vllm.v1.worker.extensible_kv_cache", "num_committable_kv_blocks", ("runner",)),
        Target(
            "vllm.v1.worker.extensible_kv_cache", "ensure_kv_cache_blocks", ("runner", "num_blocks")
        ),
    ),
    remove_when="No patch replays or reshapes a step.",
    unsupported=frozenset(
        {
            *(Feature.OTHER_MODEL, Feature.POOLING, Feature.COMPILE, Feature.HISPARSE),
            *(Feature.DATA_PARALLEL, Feature.PIPELINE_PARALLEL, Feature.CONTEXT_PARALLEL),
            *(Feature.MICRO_BATCHING, Feature.WEIGHT_OFFLOADING, Feature.WEIGHT_CACHE),
            *(Feature.OTHER_DRAFTS, Feature.ADAPTIVE_VERIFICATION),
        }
    ),
)
