"""vLLM's arguments for an engine on one GPU. Importing this does not import vLLM."""

from collections.abc import Mapping, Sequence
from typing import Any

from glmpatch.checkpoint import generated

IN_PROCESS: Mapping[str, Any] = {"load_format": generated.LOAD_FORMAT, "skip_tokenizer_init": True}
"""What `vllm.LLM` needs besides, for generated weights and prompts of token ids."""


def engine_args(
    *,
    cache_bytes: int | None,
    prefill_graphs: Sequence[int],
    decode_graphs: Sequence[int] | int | None,
    drafts: int,
    acceptance: Sequence[float] = (),
    speculative: Mapping[str, Any] | None = None,
    triton_drafts: bool = True,
    **others: Any,
) -> dict[str, Any]:
    """Keyword arguments of `vllm.LLM`.

    Args:
        cache_bytes: The KV cache's size. With None, the engine takes the whole GPU.
        prefill_graphs: Their sizes in tokens. Outside a graph, a prefill is bound by the host.
        decode_graphs: Their sizes in requests, or the largest of vLLM's own sizes.
        drafts: MTP's draft length.
        acceptance: By position, the chance that a draft and all before it are accepted. Without
            it, random weights accept none.
        speculative: More keys of the speculative config.
        triton_drafts: For the draft's BF16 experts. vLLM's own choice may need downloads.
        others: More arguments, which win.
    """
    speculation: dict[str, Any] = {"method": "mtp", "num_speculative_tokens": drafts}
    if triton_drafts:
        speculation["moe_backend"] = "triton"
    if acceptance:
        speculation["rejection_sample_method"] = "synthetic"
        speculation["synthetic_acceptance_rates"] = list(acceptance[:drafts])
    graphs: dict[str, Any] = {"prefill_cudagraph_capture_token_sizes": list(prefill_graphs)}
    if isinstance(decode_graphs, int):
        graphs["max_decode_cudagraph_capture_requests"] = decode_graphs
    elif decode_graphs:
        graphs["decode_cudagraph_capture_request_sizes"] = list(decode_graphs)
    return {
        "tensor_parallel_size": 1,
        "kv_cache_dtype": "fp8",
        "kv_cache_memory_bytes": cache_bytes,
        # With a fixed cache, this is only what must be free at the start.
        "gpu_memory_utilization": 0.05 if cache_bytes else 0.92,
        "speculative_config": {**speculation, **(speculative or {})} if drafts else None,
        "compilation_config": graphs,
        **others,
    }
