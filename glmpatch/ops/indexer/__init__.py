"""The DSA indexer of a decode step, from the FP8 query to the selected positions."""

from glmpatch.ops.record import KERNELS_REFUSE, Op
from glmpatch.ops.targets import after_loading, indexing
from glmpatch.patching.record import Patch, Target

_ADAPTER = f"{__name__}.adapter"
WORKSPACE = Target(
    "vllm.v1.worker.workspace", "WorkspaceManager.get_simultaneous", ("self", "*shapes_and_dtypes")
)

_PATCH = Patch(
    name="indexer",
    reason="Selects a decode step's keys exactly, whatever their scores, in two launches.",
    remove_when="Tuning finds vLLM's indexer as fast at every token count.",
    targets=(
        after_loading(f"{_ADAPTER}:install_layers"),
        indexing(f"{_ADAPTER}:run_indexer"),
        WORKSPACE,
    ),
    unsupported=KERNELS_REFUSE,
)

OP = Op(
    patch=_PATCH,
    packages=("glmpatch_kernels.indexer",),
    trial=f"{__name__}.trial:IndexerTrial",
    tokens=(1, 4, 8, 16, 32, 96, 256),
    shape_fields=("index_heads", "index_topk"),
    widths={"index_heads": 32, "index_topk": 2048},
    benchmarks=("t1_ctx4k", "t6_ctx4k", "t6_ctx128k", "t32_ctx32k"),
)
