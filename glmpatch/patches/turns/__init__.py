"""Mends how the API server reads and writes GLM's turns. Importing this imports nothing heavy."""

from glmpatch.patching.record import Patch, Target

_ENGINE = "vllm.parser.engine"

TURNS = Patch(
    name="turns",
    reason="Keeps GLM's answers and tool calls whole, and gives the thinking that was asked for.",
    targets=(
        Target(
            "vllm.parser.parser_manager",
            "ParserManager._compose_parser",
            (
                *("tool_parser_name", "reasoning_parser_name", "enable_auto_tools", "model_name"),
                *("is_harmony", "tool_strict_level", "tokenizer"),
            ),
            f"{__name__}.parsers:compose_parser",
        ),
        Target(
            "vllm.entrypoints.openai.responses.streaming_events",
            "split_delta",
            ("delta",),
            f"{__name__}.parsers:split_delta",
        ),
        Target(
            "vllm.renderers.base",
            "BaseRenderer.render_chat_async",
            ("conversations", "chat_params", "tok_params", "prompt_extras", "skip_mm_cache"),
            f"{__name__}.thinking:render_chat",
        ),
        Target(
            f"{_ENGINE}.parser_engine", "ParserEngine._fix_arg_types", ("args_json", "func_name")
        ),
        Target(
            f"{_ENGINE}.streaming_parser_engine",
            "StreamingParserEngine._on_terminal",
            ("terminal", "value", "token_count"),
        ),
        Target(
            f"{_ENGINE}.streaming_parser_engine",
            "StreamingParserEngine._emit_for_state",
            ("text", "token_count"),
        ),
    ),
    remove_when="Stock vLLM passes this patch's tests. Each mend names its own condition.",
)
