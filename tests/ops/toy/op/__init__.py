"""Copies the input of a linear layer."""

from glmpatch.ops.record import Op
from glmpatch.patching.record import Patch, Target

_PATCH = Patch(
    name="toy",
    reason="Shows what an op has to declare.",
    remove_when="Never.",
    targets=(
        Target(
            "vllm.model_executor.layers.linear",
            "ReplicatedLinear.forward",
            ("x",),
            f"{__name__}.adapter:run_linear",
        ),
    ),
)

OP = Op(
    patch=_PATCH,
    packages=("glmpatch_kernels.toy",),
    trial=f"{__name__}.trial:ToyTrial",
    tokens=(3, 5),
    shape_fields=("hidden",),
    benchmarks=("t3",),
)
