"""Attention's output projection."""

from glmpatch.ops.record import KERNELS_REFUSE, Op
from glmpatch.ops.targets import after_loading
from glmpatch.patching.record import Patch, Target

_ADAPTER = f"{__name__}.adapter"

_PATCH = Patch(
    name="o_proj",
    reason="Starts reading o_proj's weights while attention is still running.",
    remove_when="Tuning finds vLLM's GEMM as fast at every token count.",
    targets=(
        after_loading(f"{_ADAPTER}:install_layers"),
        Target(
            "vllm.model_executor.layers.linear",
            "RowParallelLinear.forward",
            ("input_",),
            f"{_ADAPTER}:run_linear",
        ),
    ),
    unsupported=KERNELS_REFUSE,
)

OP = Op(
    patch=_PATCH,
    packages=("glmpatch_kernels.projection",),
    trial=f"{__name__}.trial:OutputTrial",
    tokens=(1, 4, 8, 16, 32),
    shape_fields=("hidden", "heads", "v_head"),
    # Alone it follows itself, and so hides its loads behind a kernel that a model never has there.
    interacts=True,
    benchmarks=("t1", "t6", "t32"),
)
