"""Lets vLLM replay all of MTP's later drafts as one CUDA graph with FlashMLA's sparse backend.

vLLM does so where a backend can refresh its metadata on the GPU, as Blackwell's does. Otherwise the
host builds the metadata again for every draft, and that bounds a small batch.
"""

from collections.abc import Callable
from typing import Any

from vllm.v1.attention.ops.metadata import compute_token_to_req_indices

from glmpatch.patching import receipts

_NAME = "draft_graph"


def refresh_on_the_gpu(original: Callable[..., None]) -> Callable[..., None]:
    def init(builder: Any, *args: Any, **kwargs: Any) -> None:
        original(builder, *args, **kwargs)
        if builder.vllm_config.speculative_config is None:
            return
        if obstacle := _obstacle(builder):
            receipts.declined(_NAME, obstacle)
            return
        builder.supports_draft_decode_metadata_update = True
        builder.update_draft_decode_metadata = _map_tokens_to_requests

    return init


def _obstacle(builder: Any) -> str | None:
    """Anything that makes the metadata depend on more than the batch's size."""
    config = builder.vllm_config
    obstacles = {
        "the model is not GLM": config.model_config.hf_config.model_type != "glm_moe_dsa",
        "the drafts are not MTP's": config.speculative_config.method != "mtp",
        "context parallelism is on": builder.dcp_world_size > 1 or builder.use_pcp,
        "a cache in host memory is not covered": builder.use_hisparse,
        "only an FP8 cache with few heads a rank is covered": not (
            config.cache_config.cache_dtype == "fp8_ds_mla" and builder.fp8_use_mixed_batch
        ),
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)


def _map_tokens_to_requests(metadata: Any) -> None:
    """The map is the only tensor that the builder fills. The speculator advances the others."""
    if tokens := metadata.num_decode_tokens:
        receipts.launched(_NAME, "map_tokens")
        starts, requests = metadata.query_start_loc, metadata.req_id_per_token
        compute_token_to_req_indices(starts, requests, tokens, tokens)
