"""Functions of vLLM that more than one patch wraps."""

from glmpatch.patching.record import Target

ATTENTION = "vllm.models.deepseek_v32.attention"
MODELOPT = "vllm.model_executor.layers.quantization.modelopt"


def after_loading(replacement: str) -> Target:
    return Target(
        "vllm.model_executor.model_loader.utils",
        "process_weights_after_loading",
        ("model", "model_config", "target_device"),
        replacement,
    )


def expert_conversion(replacement: str) -> Target:
    return Target(
        MODELOPT, "ModelOptNvFp4FusedMoE.process_weights_after_loading", ("layer",), replacement
    )


def sparse_attention(replacement: str | None = None) -> Target:
    return Target(
        ATTENTION,
        "DeepseekV32Attention._sparse_indexer_and_attn",
        (
            *("positions", "q_c", "q_nope", "q_pe", "index_q_fp8", "index_k"),
            *("index_weights_out", "kv_c", "k_pe", "ql_nope", "mqa_q", "output"),
        ),
        replacement,
    )
