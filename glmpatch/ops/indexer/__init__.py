"""The DSA indexer of a decode step, from the FP8 query to the selected positions."""

from glmpatch.ops.record import Op
from glmpatch.ops.targets import after_loading
from glmpatch.patching.record import Target

_ADAPTER = f"{__name__}.adapter"

INDEXER_PARAMETERS = (
    *("hidden_states", "k_cache_prefix", "kv_cache", "q_quant", "q_scale", "k", "weights"),
    *("quant_block_size", "scale_fmt", "topk_tokens", "head_dim", "max_model_len"),
    *("total_seq_lens", "topk_indices_buffer", "skip_k_cache_insert", "use_pcp"),
    *("pcp_shard_decode_requests", "dense_mha_metadata_layer_name", "use_fp4_cache", "dcp_rank"),
    *("dcp_world_size", "cp_kv_cache_interleave_size", "skip_topk_buffer_clear"),
    *("candidate_blocks", "candidate_block_size", "candidate_write", "topk_backend"),
    *("logits_dtype", "dcp_direct_topk_max_rows"),
)

OP = Op(
    name="indexer",
    reason="Selects a decode step's keys exactly, whatever their scores, in two launches.",
    remove_when="Tuning finds vLLM's indexer as fast at every token count.",
    targets=(
        after_loading(f"{_ADAPTER}:adopt_layers"),
        Target(
            "vllm.model_executor.layers.sparse_attn_indexer",
            "sparse_attn_indexer",
            INDEXER_PARAMETERS,
            f"{_ADAPTER}:run_indexer",
        ),
        Target(
            "vllm.v1.worker.workspace",
            "WorkspaceManager.get_simultaneous",
            ("self", "*shapes_and_dtypes"),
        ),
    ),
    packages=("glmpatch_kernels.indexer",),
    trial=f"{__name__}.trial:IndexerTrial",
    tokens=(1, 4, 8, 16, 32, 96, 256),
    shape_fields=("index_heads", "index_topk"),
    widths={"index_heads": 32, "index_topk": 2048},
    benchmarks=("t1_ctx4k", "t6_ctx4k", "t6_ctx128k", "t32_ctx32k"),
)
