"""The ops that are tuned."""

from dataclasses import dataclass

CACHE_FORMATS = ("fp8_ds_mla", "fp8")
"""656 bytes a token (Hopper's default), and 576 (sm_100, or FlashInfer's backend on Hopper)."""


@dataclass(frozen=True)
class Op:
    """What a plan entry depends on, and what is measured for it."""

    name: str  # also the name of its patch
    shape_fields: tuple[str, ...]
    tokens: tuple[int, ...]
    packages: tuple[str, ...]  # hashed, with the modules directly in their top-level package
    trial: str  # "module:Class"
    reads_cache: bool = False


_DECODE = (1, 2, 4, 6, 8, 16, 32, 64, 96)

OPS = {
    op.name: op
    for op in (
        Op(
            name="moe",
            shape_fields=("hidden", "experts", "top_k", "expert_width"),
            tokens=(*_DECODE, 256, 512, 2048, 8192),
            packages=("glmpatch_kernels.nvfp4_moe",),
            trial="glmpatch.ops.moe.trial:MoeTrial",
        ),
        Op(
            name="sparse_mla",
            shape_fields=("heads", "kv_lora", "rope", "v_head", "index_topk"),
            tokens=(*_DECODE, 256, 768),
            packages=("glmpatch_kernels.sparse_mla",),
            trial="glmpatch.ops.sparse_mla.trial:SparseMlaTrial",
            reads_cache=True,
        ),
        Op(
            name="indexer",
            shape_fields=("index_heads", "index_topk"),
            tokens=(1, 6, 16, 32, 96, 256),
            packages=("glmpatch_kernels.indexer",),
            trial="glmpatch.ops.indexer.trial:IndexerTrial",
        ),
        Op(
            name="projections",
            shape_fields=("hidden", "heads", "q_lora", "kv_lora", "rope", "nope", "index_heads"),
            tokens=(1, 4, 8, 16, 32),
            packages=("glmpatch_kernels.projection",),
            trial="glmpatch.ops.projections.trial:ProjectionsTrial",
            reads_cache=True,
        ),
        Op(
            name="o_proj",
            shape_fields=("hidden", "heads", "v_head"),
            tokens=(1, 4, 8, 16, 32),
            packages=("glmpatch_kernels.projection",),
            trial="glmpatch.ops.projections.trial:OutputTrial",
        ),
    )
}
