"""The all-reduce between two blocks of a layer, with the residual and the norm that follow it."""

from glmpatch.ops.record import KERNELS_REFUSE, Op
from glmpatch.ops.targets import SERVING_STARTS, after_loading
from glmpatch.patching.features import Feature
from glmpatch.patching.record import Patch, Target

_ADAPTER = f"{__name__}.adapter"

_PATCH = Patch(
    name="all_reduce",
    reason="Starts a small all-reduce in the GEMM before it, and the next GEMM during its wait.",
    remove_when="The node trial finds vLLM's fused all-reduce as fast at every token count.",
    targets=(
        after_loading(f"{_ADAPTER}:install_norms"),
        Target(
            "vllm.models.common.ops.fused_allreduce_rms_norm",
            "fused_allreduce_rms_norm",
            ("hidden_states", "residual", "norm"),
            f"{_ADAPTER}:run_all_reduce",
        ),
        SERVING_STARTS,
    ),
    default_on=False,
    unsupported=KERNELS_REFUSE | {Feature.ONE_RANK},
)

OP = Op(
    patch=_PATCH,
    packages=tuple(f"glmpatch_kernels.{each}" for each in ("exchange", "projection", "nvfp4_moe")),
    trial=f"{__name__}.trial:AllReduceTrial",
    tokens=(1, 4, 8, 16, 24),
    shape_fields=("hidden",),
    interacts=True,
    exchanges=True,
)
