"""The indexer of a decode step, with each request scored on one rank and not on all."""

from dataclasses import replace

from glmpatch.ops import indexer
from glmpatch.ops.record import KERNELS_REFUSE
from glmpatch.ops.targets import SERVING_STARTS, after_loading, indexing
from glmpatch.patching.features import Feature
from glmpatch.patching.record import Patch

_ADAPTER = f"{__name__}.adapter"

_PATCH = Patch(
    name="split_indexer",
    reason="Selects each request's keys on one rank, which sends the positions to the others.",
    remove_when="vLLM splits the indexer of decode steps among the ranks.",
    targets=(
        after_loading(f"{_ADAPTER}:install_layers"),
        indexing(f"{_ADAPTER}:run_indexer"),
        indexer.WORKSPACE,
        SERVING_STARTS,
    ),
    default_on=False,
    unsupported=KERNELS_REFUSE | {Feature.ONE_RANK},
)

OP = replace(
    indexer.OP,
    patch=_PATCH,
    packages=(*indexer.OP.packages, "glmpatch_kernels.exchange"),
    trial=f"{__name__}.trial:SplitIndexerTrial",
    tokens=(8, 16, 32, 96, 256),
    supersedes=("indexer",),
    times_superseded=True,  # also at long contexts, which whole layers do not have
    exchanges=True,
    benchmarks=(),
)
