"""Mends a conversation before GLM's template renders it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from vllm.renderers.hf import HfRenderer

from glmpatch.patches.turns.thinking import with_known_effort

_PARSERS = ("glm45", "glm47")
_MEDIA = ("image_url", "input_image", "file", "input_file", "audio_url", "input_audio", "video_url")
_LEFT_OUT = {"type": "text", "text": "[An image or file was left out: this model reads only text.]"}


def serves_glm(renderer: Any) -> bool:
    parser = renderer.config.structured_outputs_config.reasoning_parser
    return isinstance(renderer, HfRenderer) and parser in _PARSERS


def _is_media(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _MEDIA


def _readable(messages: Any, tools: Any) -> Any:
    """An agent sends its history again with each turn, so one refused image would end it for good.

    Remove when vLLM has an option to tell a text-only model what it cannot be shown.
    """
    if not tools and all(message.get("role") != "tool" for message in messages):
        return messages
    readable: list[Any] = []
    for message in messages:
        parts = [] if isinstance(content := message.get("content"), str) else list(content or ())
        match readable[-1:]:
            # /v1/messages makes a tool's image a user's turn, which would clear the thinking.
            case [{"role": "tool", "content": str(text)}] if parts and all(map(_is_media, parts)):
                readable[-1] = readable[-1] | {"content": text + _LEFT_OUT["text"]}
            case _:
                parts = [_LEFT_OUT if _is_media(part) else part for part in parts]
                readable.append(message | {"content": parts} if parts else message)
    return readable


def render_chat(original: Callable[..., Any]) -> Callable[..., Any]:
    def render(renderer: Any, conversations: Any, chat_params: Any, *args: Any, **rest: Any) -> Any:
        if serves_glm(renderer):
            options = with_known_effort(renderer, chat_params)
            chat_params = replace(chat_params, chat_template_kwargs=options)
            if not renderer.model_config.is_multimodal_model:
                conversations = [_readable(each, options.get("tools")) for each in conversations]
        return original(renderer, conversations, chat_params, *args, **rest)

    return render


def _result_part(part: Any) -> list[Any]:
    match part:
        case {"type": "text" | "image" | "tool_reference"}:
            return [part]
        case {"source": {"type": "text", "data": text}} | {"content": str(text)}:
            return [{"type": "text", "text": text}]
        case {"source": {"content": list(parts)}} | {"content": list(parts)}:
            return [each for inner in parts for each in _result_part(inner)]
    return [_LEFT_OUT]


def convert_tool_result(original: Callable[..., Any]) -> Callable[..., Any]:
    """Remove when /v1/messages stops dropping the documents and search results that a tool gave."""

    def convert(serving: Any, block: Any, openai_messages: Any) -> Any:
        if isinstance(block.content, list):
            block = block.model_copy(update={"content": _result_part({"content": block.content})})
        return original(serving, block, openai_messages)

    return convert
