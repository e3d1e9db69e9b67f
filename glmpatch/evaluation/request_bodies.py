"""The bodies of the three chat APIs: which one a history is written for, and each as a chat."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

from glmpatch.errors import GlmpatchError, printable

Json = dict[str, Any]

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response"), "tool"),
    "function_call": "assistant",
}
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking")
_TEXT_PART = {"type", "text", "cache_control", "annotations", "logprobs", "label"}
MEDIA = re.compile("image|audio|video|file|document")


class LayoutError(GlmpatchError):
    """The record holds no request that we know how to send."""


def take(fields: Json, *keys: str) -> Any:
    """Remove and return the first that is filled. What nobody takes is not sent."""
    return next((fields.pop(key) for key in keys if fields.get(key) not in (None, "")), None)


def parsed(value: Any) -> Any:
    """Tables and logs keep JSON in a string."""
    is_json = isinstance(value, str) and value.lstrip()[:1] in ("[", "{")
    return json.loads(value) if is_json else value


def history(body: Json) -> list[Json]:
    return body["input"] if "input" in body else body["messages"]


def texts_in(value: object) -> Iterator[str]:
    """What is said in messages of any of the APIs."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for each in value:
            yield from texts_in(each)
    elif isinstance(value, dict):
        _refuse_media(value)
        yield from texts_in(value.get("content") or value.get("text") or value.get("output"))


def _refuse_media(part: Json) -> None:
    if MEDIA.search(kind := str(part.get("type"))):
        raise LayoutError(f"a message holds a part of type {printable(kind)}: give only text.")


def address(fields: Json) -> str:
    """Where a logged request went. LiteLLM names the kind of call instead."""
    return str(next(filter(None, map(fields.get, ("url", "path", "endpoint", "call_type"))), ""))


def route_of(key: str, items: list[Json], fields: Json) -> str:
    """`items` stood under `key`, and `fields` is the rest of the record."""
    roles = {item.get("role") for item in items}
    if "tool" in roles or any("tool_calls" in item or "from" in item for item in items):
        return CHAT
    if key == "input" and ("model" in fields or any("type" in item for item in items)):
        return RESPONSES
    if (url := address(fields)) in ("responses", "aresponses"):
        return RESPONSES
    lists = (item["content"] for item in items if isinstance(item.get("content"), list))
    signs = (
        any(isinstance(p, dict) and p.get("type") in _ANTHROPIC_BLOCKS for c in lists for p in c),
        any("input_schema" in tool for tool in fields.get("tools") or ()),
        isinstance(fields.get("system"), list) or {"system", "model"} <= fields.keys(),
        fields.keys() & {"stop_sequences", "output_config"},
        MESSAGES in url or url == "anthropic_messages",
    )
    return MESSAGES if any(signs) and roles <= {"user", "assistant", "system"} else CHAT


def chat_messages(items: Iterable[Json], rest: list[Json]) -> list[Json]:
    """From OpenAI's format or ShareGPT's. `rest` gains the keys that are not sent."""
    messages: list[Json] = []
    waiting: list[str] = []
    for number, item in enumerate(items):
        rest.append(fields := {**item})
        if (role := str(take(fields, "role", "from")).strip().lower()) not in _ROLES:
            raise LayoutError(
                f"a message has the unknown role {printable(role)}. "
                f"Its keys are: {printable(', '.join(item))}."
            )
        content = take(fields, "content", "value", "text")
        content = [*content] if isinstance(content, Iterator) else content  # From vLLM's converter.
        calls = take(fields, "tool_calls", "function_call")
        if role == "function_call":
            content, calls = "", parsed(content)
        is_parts = isinstance(content, list) and all(_is_text_part(each) for each in content)
        message: Json = {"role": _ROLES[role], "content": content if is_parts else joined(content)}
        if reasoning := take(fields, "reasoning", "reasoning_content"):
            message["reasoning"] = reasoning
            if fields.get("reasoning_content") == reasoning:  # Some servers write both.
                del fields["reasoning_content"]
        for index, call in enumerate(calls if isinstance(calls, list) else filter(None, [calls])):
            waiting.append(call.get("id") or f"call_{number}_{index}")
            message.setdefault("tool_calls", []).append(_call(call, waiting[-1]))
        if message["role"] == "tool":
            known = message["tool_call_id"] = take(fields, "tool_call_id") or [*waiting, "call"][0]
            waiting = [each for each in waiting if each != known]
        messages.append(message)
    return messages


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text"


def _call(call: Json, call_id: str) -> Json:
    function = call.get("function", call)
    arguments = function.get("arguments") or {}
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    function = {"name": function["name"], "arguments": arguments}
    return {"id": call_id, "type": "function", "function": function}


def joined(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(filter(None, map(joined, content)))
    if isinstance(content, dict):
        _refuse_media(content)
        if "text" in content and content.keys() <= _TEXT_PART:
            return joined(content["text"])
        return json.dumps(content, ensure_ascii=False)
    return "" if content is None else str(content)


def tool_for(route: str, tool: Json) -> Json:
    """A tool that is written for `route` stays as it is. Data sets give bare functions."""
    native = {CHAT: "function", MESSAGES: "input_schema", RESPONSES: "type"}[route]
    function = dict(tool.get("function", tool).items())
    if native in tool and (route == CHAT or "function" not in tool):
        return {"type": "function", **tool} if route == CHAT else tool
    named = {"name": function["name"], "description": function.get("description") or ""}
    schema = take(function, "parameters", "input_schema") or {"type": "object"}
    if route == MESSAGES:
        return named | {"input_schema": schema}
    named["parameters"] = schema
    return {"type": "function"} | ({"function": named} if route == CHAT else named)


def as_chat(route: str, body: Json, where: str) -> Json:
    """What vLLM itself makes of `body`. Only the other two routes pay for importing it."""
    if route == CHAT:
        return body
    try:
        with mock.patch.dict(os.environ):  # What the import sets must reach no later server.
            chat = _from_messages(body) if route == MESSAGES else _from_responses(body)
    except Exception as error:  # vLLM refuses with errors of several kinds.
        raise LayoutError(f"vLLM refuses your {where} for {route}: {printable(error)}") from error
    return chat | {"messages": chat_messages(chat["messages"], [])}


def _from_messages(body: Json) -> Json:
    from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
    from vllm.entrypoints.anthropic.serving import AnthropicServingMessages

    request = AnthropicMessagesRequest.model_validate(body | {"model": "any", "max_tokens": 2**30})
    return AnthropicServingMessages.to_chat_completion_request(request).model_dump(
        mode="json",
        by_alias=True,
        exclude={"model", "max_tokens", "max_completion_tokens", "min_tokens"},
        exclude_unset=True,
        exclude_none=True,
    )


def _from_responses(body: Json) -> Json:
    from vllm.entrypoints.openai.responses import utils
    from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

    request, chat = ResponsesRequest.model_validate({**body}), {**body}
    del chat["input"]
    chat["messages"] = utils.construct_input_messages(
        request_instructions=take(chat, "instructions"), request_input=request.input
    )
    tools = utils.construct_tool_dicts(request.template_tools(), request.tool_choice)
    chat["tools"] = [
        {"type": "function", "function": _filled(each["function"])} for each in tools or ()
    ] or None
    chat["reasoning_effort"] = (take(chat, "reasoning") or {}).get("effort")
    if shape := (take(chat, "text") or {}).get("format"):
        schema = {key: value for key, value in shape.items() if key != "type"}
        chat["response_format"] = _filled({"type": shape["type"], "json_schema": schema or None})
    if name := getattr(request.tool_choice, "name", None):
        chat["tool_choice"] = {"type": "function", "function": {"name": name}}
    if not tools:
        chat["tool_choice"] = None
    return _filled(chat)


def _filled(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value is not None}
