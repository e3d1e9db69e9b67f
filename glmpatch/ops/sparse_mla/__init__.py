"""Sparse attention, from the absorbed query and the selected positions to the heads' values."""

from glmpatch.ops.record import CACHE_READERS_REFUSE, DECODE_TOKENS, Op
from glmpatch.ops.targets import after_loading, sparse_attention
from glmpatch.patching.record import Patch, Target

_ADAPTER = f"{__name__}.adapter"

_PATCH = Patch(
    name="sparse_mla",
    reason="Attends with 8 heads unpadded, and folds the merge into the value projection.",
    remove_when="Tuning finds vLLM's sparse attention as fast at every token count.",
    targets=(
        after_loading(f"{_ADAPTER}:install_layers"),
        sparse_attention(f"{_ADAPTER}:run_attention"),
        Target(
            "vllm.model_executor.layers.attention.attention",
            "get_attention_context",
            ("layer_name",),
        ),
    ),
    unsupported=CACHE_READERS_REFUSE,
)

OP = Op(
    patch=_PATCH,
    packages=("glmpatch_kernels.sparse_mla",),
    trial=f"{__name__}.trial:SparseMlaTrial",
    tokens=(*DECODE_TOKENS, 256, 768),
    shape_fields=("heads", "kv_lora", "rope", "v_head", "index_topk"),
    widths={"heads": 8, "kv_lora": 512, "rope": 64},
    reads_cache=True,
    backend="attention",
    benchmarks=("t1", "t6", "t32", "t96"),
)
