"""Adds to a launched server's /metrics which ops are at work, and the steps that they served.

Workers count into their receipts, and at a scrape the HTTP server asks the launcher for those.
Importing this imports nothing heavy.
"""

from glmpatch.envs import Env
from glmpatch.patching.record import Patch, Target

STEPS_NOTE = "steps"
"""In an op's receipt: {"all": counts, "served": counts}, each by the kind of step."""

_STEPS = f"{__name__}.steps"
_FULL = "vllm.v1.worker.gpu.cudagraph_utils"
_PIECEWISE = "vllm.compilation.breakable_cudagraph"

EXPORT = Patch(
    name="metrics",
    reason="Shows the ops in /metrics. Stock has it too, so that a fall back to stock shows.",
    targets=(
        Target(
            "vllm.entrypoints.serve.instrumentator.metrics",
            "attach_router",
            ("app",),
            f"{__name__}.collector:extend_route",
        ),
    ),
    remove_when="No op is left.",
)

COUNT = Patch(
    name="step_counts",
    reason="Counts the steps in which each op ran, from Python or inside a CUDA graph.",
    targets=(
        Target(
            "vllm.v1.worker.gpu_worker",
            "Worker.execute_model",
            ("self", "scheduler_output"),
            f"{_STEPS}:count_step",
        ),
        Target(
            _FULL,
            "CudaGraphManager.capture",
            ("self", "create_forward_fn", "progress_bar_desc", "stream"),
            f"{_STEPS}:capture_full",
        ),
        Target(_FULL, "CudaGraphManager.run_fullgraph", ("self", "desc"), f"{_STEPS}:replay_full"),
        *(
            Target(_PIECEWISE, f"BreakableCUDAGraphCapture.{method}", ("self",), f"{_STEPS}:{ours}")
            for method, ours in (
                ("_begin_segment", "begin_piece"),
                ("_end_segment", "end_piece"),
                ("replay", "replay_pieces"),
            )
        ),
    ),
    remove_when="No op is left.",
)


def hooks() -> tuple[Patch, ...]:
    """None changes what vLLM computes. Without the launcher there are no receipts to use."""
    env = Env.read()
    if not (env.metrics and env.receipts):
        return ()
    return (EXPORT, COUNT) if env.patching else (EXPORT,)
