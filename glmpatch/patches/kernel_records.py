"""The patches that put our kernels into the model."""

from dataclasses import replace

from glmpatch.patching.record import Patch, Target

_ATTENTION = "vllm.models.deepseek_v32.attention"
_MODELOPT = "vllm.model_executor.layers.quantization.modelopt"
INDEXER_PARAMETERS = (
    *("hidden_states", "k_cache_prefix", "kv_cache", "q_quant", "q_scale", "k", "weights"),
    *("quant_block_size", "scale_fmt", "topk_tokens", "head_dim", "max_model_len"),
    *("total_seq_lens", "topk_indices_buffer", "skip_k_cache_insert", "use_pcp"),
    *("pcp_shard_decode_requests", "dense_mha_metadata_layer_name", "use_fp4_cache", "dcp_rank"),
    *("dcp_world_size", "cp_kv_cache_interleave_size", "skip_topk_buffer_clear"),
    *("candidate_blocks", "candidate_block_size", "candidate_write", "topk_backend"),
    *("logits_dtype", "dcp_direct_topk_max_rows"),
)
_RUN_BLOCK = Target(
    "vllm.model_executor.models.deepseek_v2",
    "DeepseekV2MoE.forward",
    ("hidden_states", "already_sequence_parallel"),
    "glmpatch.ops.moe.adapter:run_block",
)
_ATTEND = Target(
    _ATTENTION,
    "DeepseekV32Attention._sparse_indexer_and_attn",
    (
        *("positions", "q_c", "q_nope", "q_pe", "index_q_fp8", "index_k"),
        *("index_weights_out", "kv_c", "k_pe", "ql_nope", "mqa_q", "output"),
    ),
    "glmpatch.ops.sparse_mla.adapter:run_attention",
)


def _after_loading(replacement: str) -> Target:
    return Target(
        "vllm.model_executor.model_loader.utils",
        "process_weights_after_loading",
        ("model", "model_config", "target_device"),
        replacement,
    )


def _expert_conversion(replacement: str) -> Target:
    return Target(
        _MODELOPT, "ModelOptNvFp4FusedMoE.process_weights_after_loading", ("layer",), replacement
    )


KERNEL_PATCHES = (
    Patch(
        name="gate_up_scales",
        reason="Keeps the global scales of gate and up apart where vLLM would use one for both.",
        targets=(
            _expert_conversion("glmpatch.patches.gate_up_scales:keep_up_scale"),
            Target(
                _MODELOPT,
                "ModelOptLinearMethod.process_weights_after_loading",
                ("layer",),
                "glmpatch.patches.gate_up_scales:keep_linear_scales",
            ),
        ),
        remove_when="vLLM keeps both global scales on every NVFP4 backend.",
    ),
    Patch(
        name="moe",
        reason="Runs the whole NVFP4 MoE block in three launches, with BF16 activations.",
        targets=(
            _after_loading("glmpatch.ops.moe.adapter:adopt_blocks"),
            _expert_conversion("glmpatch.ops.moe.adapter:skip_conversion"),
            Target(
                _MODELOPT,
                "ModelOptNvFp4FusedMoE.get_fused_moe_quant_config",
                ("layer",),
                "glmpatch.ops.moe.adapter:hide_quant_config",
            ),
            _RUN_BLOCK,
        ),
        remove_when="Tuning finds vLLM's MoE block as fast at every token count.",
    ),
    Patch(
        name="draft_nvfp4",
        reason="Quantises the MTP draft's BF16 experts to NVFP4. It may lower acceptance.",
        targets=(_after_loading("glmpatch.patches.draft_nvfp4:quantise_draft"), _RUN_BLOCK),
        remove_when="Checkpoints store the draft's experts in NVFP4.",
        default_on=False,
    ),
    Patch(
        name="sparse_mla",
        reason="Attends with 8 heads unpadded, and folds the merge into the value projection.",
        targets=(
            _after_loading("glmpatch.ops.sparse_mla.adapter:adopt_layers"),
            _ATTEND,
            Target(
                "vllm.model_executor.layers.attention.attention",
                "get_attention_context",
                ("layer_name",),
            ),
        ),
        remove_when="Tuning finds vLLM's sparse attention as fast at every token count.",
    ),
    Patch(
        name="indexer",
        reason="Selects a decode step's keys exactly, whatever their scores, in two launches.",
        targets=(
            _after_loading("glmpatch.ops.indexer.adapter:adopt_layers"),
            Target(
                "vllm.model_executor.layers.sparse_attn_indexer",
                "sparse_attn_indexer",
                INDEXER_PARAMETERS,
                "glmpatch.ops.indexer.adapter:run_indexer",
            ),
            Target(
                "vllm.v1.worker.workspace",
                "WorkspaceManager.get_simultaneous",
                ("self", "*shapes_and_dtypes"),
            ),
        ),
        remove_when="Tuning finds vLLM's indexer as fast at every token count.",
    ),
    Patch(
        name="projections",
        reason="Goes from the hidden state to the queries and cached keys in three launches.",
        targets=(
            _after_loading("glmpatch.ops.projections.adapter:adopt_layers"),
            Target(
                _ATTENTION,
                "DeepseekV32Attention.forward",
                ("positions", "hidden_states"),
                "glmpatch.ops.projections.adapter:run_projections",
            ),
            replace(_ATTEND, replacement=None),
        ),
        remove_when="Tuning finds vLLM's projections as fast at every token count.",
    ),
    Patch(
        name="draft_graph",
        reason="Replays MTP's later drafts as one CUDA graph on Hopper, as vLLM does on Blackwell.",
        targets=(
            Target(
                "vllm.v1.attention.backends.mla.flashmla_sparse",
                "FlashMLASparseMetadataBuilder.__init__",
                ("self", "kv_cache_spec", "layer_names", "vllm_config", "device"),
                "glmpatch.patches.draft_graph:refresh_on_the_gpu",
            ),
            Target(
                "vllm.v1.attention.backend",
                "AttentionMetadataBuilder.update_draft_decode_metadata",
                ("self", "metadata"),
            ),
            Target(
                "vllm.v1.attention.ops.metadata",
                "compute_token_to_req_indices",
                ("query_start_loc", "out", "num_mapped_tokens", "num_tokens"),
            ),
        ),
        remove_when="FlashMLA's sparse backend updates a draft's metadata in place.",
    ),
    Patch(
        name="o_proj",
        reason="Starts reading o_proj's weights while attention is still running.",
        targets=(
            _after_loading("glmpatch.ops.o_proj.adapter:adopt_layers"),
            Target(
                "vllm.model_executor.layers.linear",
                "RowParallelLinear.forward",
                ("input_",),
                "glmpatch.ops.o_proj.adapter:run_linear",
            ),
        ),
        remove_when="Tuning finds vLLM's GEMM as fast at every token count.",
        # It wins its trial, where it follows itself, but costs time in a whole step.
        default_on=False,
    ),
)
