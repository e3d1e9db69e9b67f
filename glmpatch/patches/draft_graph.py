"""Lets vLLM replay all of MTP's later drafts as one CUDA graph with FlashMLA's sparse backend.

vLLM does so where a backend can refresh its metadata on the GPU, as Blackwell's does. Otherwise the
host builds the metadata again for every draft, and that bounds a small batch.
"""

from collections.abc import Callable
from typing import Any

from vllm.v1.attention.ops.metadata import compute_token_to_req_indices

from glmpatch.patches import DRAFT_GRAPH
from glmpatch.patching import receipts
from glmpatch.patching.features import Features

_NAME = "draft_graph"


def refresh_on_the_gpu(original: Callable[..., None]) -> Callable[..., None]:
    def init(builder: Any, *args: Any, **kwargs: Any) -> None:
        original(builder, *args, **kwargs)
        if builder.vllm_config.speculative_config is None:
            return
        if reason := _unsupported_reason(builder):
            receipts.declined(_NAME, reason)
            return
        builder.supports_draft_decode_metadata_update = True
        builder.update_draft_decode_metadata = _map_tokens_to_requests

    return init


def _unsupported_reason(builder: Any) -> str | None:
    """Anything that makes the metadata depend on more than the batch's size."""
    config = builder.vllm_config
    if reason := Features.from_vllm_config(config).refusal(DRAFT_GRAPH.unsupported):
        return reason
    if not (config.cache_config.cache_dtype == "fp8_ds_mla" and builder.fp8_use_mixed_batch):
        return "only an FP8 cache with few heads a rank is supported"
    return None


def _map_tokens_to_requests(metadata: Any) -> None:
    """The map is the only tensor that the builder fills. The speculator advances the others."""
    if tokens := metadata.num_decode_tokens:
        receipts.launched(_NAME, "map_tokens")
        starts, requests = metadata.query_start_loc, metadata.req_id_per_token
        compute_token_to_req_indices(starts, requests, tokens, tokens)
