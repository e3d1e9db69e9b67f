"""The all-reduce between two blocks of a layer, with the residual and the norm that follow it."""

from glmpatch.ops.record import Op
from glmpatch.ops.targets import SERVING_STARTS, after_loading
from glmpatch.patching.record import Target

_ADAPTER = f"{__name__}.adapter"

OP = Op(
    name="all_reduce",
    reason="Starts a small all-reduce in the GEMM before it, and the next GEMM during its wait.",
    remove_when="The node trial finds vLLM's fused all-reduce as fast at every token count.",
    targets=(
        after_loading(f"{_ADAPTER}:adopt_norms"),
        Target(
            "vllm.models.common.ops.fused_allreduce_rms_norm",
            "fused_allreduce_rms_norm",
            ("hidden_states", "residual", "norm"),
            f"{_ADAPTER}:run_all_reduce",
        ),
        SERVING_STARTS,
    ),
    packages=tuple(f"glmpatch_kernels.{each}" for each in ("exchange", "projection", "nvfp4_moe")),
    trial=f"{__name__}.trial:AllReduceTrial",
    tokens=(1, 4, 8, 16, 24),
    shape_fields=("hidden",),
    interacts=True,
    exchanges=True,
)
