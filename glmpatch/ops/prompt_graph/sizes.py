"""On Hopper vLLM captures steps of up to 512 tokens, and runs a larger one with no graph at all."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from glmpatch.ops.prompt_graph import OP
from glmpatch.patching.features import Features

# Beyond it the GPU bounds a step there, and padding to a graph's size would add up to a quarter.
_LARGEST_GRAPH = 1024


def capture_longer_prompts(original: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def get_cudagraph_capture_defaults(platform: Any, vllm_config: Any) -> Any:
        defaults = original(platform, vllm_config)
        refusal = Features.from_vllm_config(vllm_config).refusal(OP.patch.unsupported)
        if refusal or defaults.max_prefill_tokens is not None:
            return defaults
        return replace(
            defaults,
            max_prefill_tokens=_LARGEST_GRAPH,
            max_decode_requests=vllm_config.scheduler_config.max_num_seqs,
            max_decode_tokens=defaults.legacy_max_tokens,
        )

    return get_cudagraph_capture_defaults
