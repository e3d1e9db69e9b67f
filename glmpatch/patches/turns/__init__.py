"""Mends how the API server reads and writes GLM's turns. Importing this imports nothing heavy."""

from glmpatch.patching.record import Patch, Target

_ENGINE = "vllm.parser.engine"
_RESPONSES = "vllm.entrypoints.openai.responses"
_TOOLS = f"{__name__}.tools"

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
            f"{_RESPONSES}.streaming_events",
            "split_delta",
            ("delta",),
            f"{__name__}.parsers:split_delta",
        ),
        Target(
            "vllm.renderers.base",
            "BaseRenderer.render_chat_async",
            ("conversations", "chat_params", "tok_params", "prompt_extras", "skip_mm_cache"),
            f"{__name__}.prompts:render_chat",
        ),
        Target(
            "vllm.entrypoints.anthropic.serving",
            "AnthropicServingMessages.to_chat_completion_request",
            ("anthropic_request", "merge_inline_system", "disabled_thinking_effort"),
            f"{__name__}.prompts:convert_messages",
        ),
        Target(
            "vllm.entrypoints.openai.chat_completion.protocol",
            "ChatCompletionRequest.build_chat_params",
            ("default_template", "default_template_content_format", "reasoning_effort_map"),
            f"{__name__}.thinking:build_chat_params",
        ),
        Target(
            f"{_RESPONSES}.protocol",
            "_hoist_additional_tools_items",
            ("data",),
            f"{_TOOLS}:read_request",
        ),
        Target(
            "vllm.renderers.online_renderer",
            "OnlineRenderer.render_responses",
            (
                *("request", "previous_messages", "previous_response_outputs"),
                *("tool_server", "skip_mm_cache"),
            ),
            f"{_TOOLS}:render_responses",
        ),
        Target(
            "vllm.tool_parsers.utils", "get_function_tools", ("tools",), f"{_TOOLS}:on_flat_tools"
        ),
        Target(f"{_RESPONSES}.utils", "custom_tool_names", ("tools",), f"{_TOOLS}:on_flat_tools"),
        Target(
            f"{_RESPONSES}.serving",
            "OpenAIServingResponses._make_response_output_items",
            ("request", "final_output", "tokenizer", "parser"),
            f"{_TOOLS}:output_items",
        ),
        Target(
            f"{_RESPONSES}.serving",
            "OpenAIServingResponses._process_simple_streaming_events",
            (
                *("request", "sampling_params", "result_generator", "context", "model_name"),
                *("tokenizer", "request_metadata", "created_time"),
                "_increment_sequence_number_and_return",
            ),
            f"{_TOOLS}:stream_events",
        ),
        Target(
            "vllm.tool_parsers.structural_tag_registry",
            "_glm_4_7_value_format",
            ("prop",),
            f"{__name__}.schemas:value_format",
        ),
        Target(f"{_ENGINE}.parser_engine", "ParserEngine._is_valid_tool_name", ("name",)),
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
