"""Mends a conversation before GLM's template renders it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.renderers.hf import HfRenderer

from glmpatch.patches.turns.scope import only_for_glm
from glmpatch.patches.turns.thinking import with_known_effort

_ROLES = ("system", "developer", "user", "assistant", "tool")
_MEDIA = ("image_url", "input_image", "file", "input_file", "audio_url", "input_audio", "video_url")
_LEFT_OUT = {"type": "text", "text": "[An image or file was left out: this model reads only text.]"}
_BILLING = "x-anthropic-billing-header"


def _parts(message: Any) -> list[Any]:
    return [] if isinstance(content := message.get("content"), str) else list(content or ())


def _is(part: Any, *kinds: str) -> bool:
    return isinstance(part, dict) and part.get("type") in kinds


def _whole(message: Any, *, is_own_template: bool) -> Iterator[Any]:
    """Remove when vLLM and GLM's template show or refuse all that a message holds."""
    if is_own_template and (message["role"] not in _ROLES or message.get("function_call")):
        lost = "function_call" if message["role"] in _ROLES else message["role"]
        problem = f"GLM cannot read a {lost!r} message. Use {', '.join(_ROLES)} and tool_calls."
        raise VLLMValidationError(problem, parameter="messages")
    parts = _parts(message)
    if (refusal := message.get("refusal")) and message.get("content"):
        parts = [*(parts or [message["content"]]), refusal]
    references = [part for part in parts if _is(part, "tool_reference")]
    if 0 < len(references) < len(parts):  # The template shows either these or the text.
        yield message | {"content": references}
        parts = [part for part in parts if part not in references]
    yield message | {"content": parts} if parts else message


def _readable(messages: Any, tools: Any) -> Any:
    """An agent sends its history again with each turn, so one refused image would end it for good.

    Remove when vLLM has an option to tell a text-only model what it cannot be shown.
    """
    if not tools and all(message.get("role") != "tool" for message in messages):
        return messages
    readable: list[Any] = []
    for message in messages:
        parts = [_LEFT_OUT if _is(part, *_MEDIA) else part for part in _parts(message)]
        is_media = parts and all(part is _LEFT_OUT for part in parts)
        match readable[-1:]:
            # /v1/messages makes a tool's image a user's turn, which would clear the thinking.
            case [{"role": "tool", "content": str(text)}] if is_media and message["role"] == "user":
                readable[-1] = readable[-1] | {"content": text + _LEFT_OUT["text"]}
            case _:
                readable.append(message | {"content": parts} if parts else message)
    return readable


@only_for_glm
def render_chat(original: Callable[..., Any]) -> Callable[..., Any]:
    def render(renderer: Any, conversations: Any, chat_params: Any, *args: Any, **rest: Any) -> Any:
        if isinstance(renderer, HfRenderer):
            options = with_known_effort(renderer, chat_params)
            chat_params = replace(chat_params, chat_template_kwargs=options)
            is_own = chat_params.chat_template is None
            conversations = [
                [whole for message in each for whole in _whole(message, is_own_template=is_own)]
                for each in conversations
            ]
            if not renderer.model_config.is_multimodal_model:
                conversations = [_readable(each, options.get("tools")) for each in conversations]
        return original(renderer, conversations, chat_params, *args, **rest)

    return render


def _text(part: Any) -> str | None:
    match part:
        case {"text": str(text)} | {"refusal": str(text)}:
            return text
    return None


def with_one_part(item: Any) -> Any:
    """Remove when /v1/responses reads more than the first part of an answer or of its reasoning."""
    match item:
        case {"type": "reasoning"}:
            fields = [("content", "reasoning_text", ""), ("summary", "summary_text", "\n\n")]
        case {"role": "assistant"}:
            fields = [("content", "output_text", "")]
        case _:
            return item
    for field, kind, between in fields:
        texts: list[Any] = list(map(_text, parts)) if type(parts := item.get(field)) is list else []
        if texts and None not in texts:
            item = item | {field: [{"type": kind, "text": between.join(texts)}]}
    return item


def _result_parts(part: Any) -> list[Any]:
    match part:
        case {"type": "text" | "image" | "tool_reference"}:
            return [part]
        case str(text) | {"type": "content", "content": str(text)}:
            return [{"type": "text", "text": text}]
        case list(parts) | {"type": "content", "content": list(parts)}:
            return [each for inner in parts for each in _result_parts(inner)]
        case {"source": {"type": "text", "data": text}}:
            return _result_parts(part | {"source": text})
        case {"type": "document" | "search_result"} | {"content": _}:
            fields = ("title", "context", "source", "content")
            return _result_parts([part[field] for field in fields if part.get(field)])
    return [_LEFT_OUT]


def _without_billing(text: str | None) -> str | None:
    return text.partition("\n")[2] if text and text.startswith(_BILLING) else text


@only_for_glm
def convert_messages(original: Callable[..., Any]) -> Callable[..., Any]:
    """Remove when /v1/messages keeps a tool's documents, and the text after a billing line."""

    def convert(serving: Any, request: Any, **options: Any) -> Any:
        for block in request.system if isinstance(request.system, list) else ():
            block.text = _without_billing(block.text)
        for message in request.messages:
            for block in message.content if isinstance(message.content, list) else ():
                if message.role == "system":
                    block.text = _without_billing(block.text)
                elif message.role == "user" and isinstance(block.content, list):
                    block.content = _result_parts(block.content)
            if message.role == "system" and isinstance(message.content, str):
                message.content = _without_billing(message.content)
        return original(serving, request, **options)

    return convert
