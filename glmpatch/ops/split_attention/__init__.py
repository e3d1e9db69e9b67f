"""The sparse attention of a decode step, with each token's keys read on one rank and not on all."""

from dataclasses import replace

from glmpatch.ops import sparse_mla
from glmpatch.ops.record import CACHE_READERS_REFUSE
from glmpatch.ops.targets import SERVING_STARTS, after_loading, sparse_attention
from glmpatch.patching.features import Feature
from glmpatch.patching.record import Patch, Target

_ADAPTER = f"{__name__}.adapter"
_PARAMETERS = ("self", "q", "kv_c_and_k_pe_cache", "attn_metadata", "layer")

_PATCH = Patch(
    name="split_attention",
    reason="Attends to each token's keys on one rank, with the heads of all ranks.",
    remove_when="vLLM splits the attention of decode steps by token, as it does a long prefill's.",
    targets=(
        after_loading(f"{_ADAPTER}:install_layers"),
        sparse_attention(f"{_ADAPTER}:run_attention"),
        Target(
            "vllm.model_executor.layers.attention.sparse_mla_attention",
            "SparseMLACommonImpl.forward_mqa",
            _PARAMETERS,
        ),
        Target(
            "vllm.v1.attention.backends.mla.flashmla_sparse",
            "FlashMLASparseImpl.forward_mqa",
            _PARAMETERS,
        ),
        SERVING_STARTS,
    ),
    default_on=False,
    unsupported=CACHE_READERS_REFUSE | {Feature.ONE_RANK},
)

OP = replace(
    sparse_mla.OP,
    patch=_PATCH,
    packages=("glmpatch_kernels.exchange",),
    trial=f"{__name__}.trial:SplitAttentionTrial",
    tokens=(16, 32, 64, 96, 256),
    supersedes=("sparse_mla",),
    exchanges=True,
    benchmarks=(),
)
