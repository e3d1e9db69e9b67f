"""Patches for the API server's process. Importing this imports nothing heavy."""

from glmpatch.patching.features import Feature
from glmpatch.patching.record import Patch, Target

_ADAPTER = f"{__name__}.adapter"
_OPTIONS = ("tok_params", "prompt_extras", "skip_mm_cache")

TOKEN_CACHE = Patch(
    name="token_cache",
    reason="Tokenises only the new parts of a conversation. vLLM does all of it at every turn.",
    targets=(
        *(
            Target(
                "vllm.renderers.base",
                f"BaseRenderer.{method}{variant}",
                ("self", *inputs, *_OPTIONS),
                f"{_ADAPTER}:{method}",
            )
            for method, inputs in (
                ("render_chat", ("conversations", "chat_params")),
                ("render_cmpl", ("prompts",)),
            )
            for variant in ("", "_async")
        ),
        Target(
            "vllm.renderers.hf",
            "tokenize_prompt",
            ("tokenizer", "prompt", "params", "want_offsets"),
            f"{_ADAPTER}:tokenize_prompt",
        ),
        Target(
            "vllm.entrypoints.anthropic.serving",
            "AnthropicServingMessages.count_tokens",
            ("self", "request", "raw_request"),
            f"{_ADAPTER}:count_tokens",
        ),
    ),
    remove_when="vLLM keeps the token ids of earlier turns, or tokenises as fast as it looks up.",
    # With embeddings the chat template tokenises. Without prefix caching, users share nothing.
    unsupported=frozenset({Feature.NO_TOKENIZER, Feature.PROMPT_EMBEDS, Feature.NO_PREFIX_CACHING}),
)
