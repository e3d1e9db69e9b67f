"""Finds the request in one record of a prompt set, a chat data set or a request log."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from glmpatch.errors import printable

Json = dict[str, Any]

# The first of each that a record has is used.
_LISTS = ("prompts", "data", "requests")
_ENVELOPES = ("body", "request")
_CHATS = ("messages", "conversations", "conversation")
_WHOLE_PROMPTS = ("prompt", "text")
_TASKS = ("turns", "question", "problem", "instruction", "query", "input")
_SYSTEM = ("system", "system_prompt", "instructions")
_TOOLS = ("tools", "functions", "function")
_LENGTHS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "output_tokens")
# What evaluation sets keep beside a task, and send with it.
_MATERIAL = ("context", "input", "choices", "options")
# What a record says about the answer is not for the model.
_ANSWERS = ("output", "answer", "answers", "response", "completion", "solution", "reference")
_REQUESTS = (*_CHATS, *_WHOLE_PROMPTS, *_TASKS)
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response"), "tool"),
}
_SURROGATE = re.compile("[\ud800-\udfff]")


class LayoutError(Exception):
    """The record holds no request that we know how to send."""


@dataclass(frozen=True)
class Prompt:
    """A plain prompt, or a chat in OpenAI's format that ends with a user's or a tool's turn.

    A chat's `text` is that of its messages, joined. `max_tokens` is the length that was logged.
    """

    text: str
    messages: list[Json] | None = None
    tools: list[Json] | None = None
    max_tokens: int | None = None

    def chat(self) -> Json:
        """These fields of a request to /v1/chat/completions."""
        messages = self.messages or [{"role": "user", "content": self.text}]
        return {"messages": messages} | ({"tools": self.tools} if self.tools else {})


Own = Sequence[Prompt]
"""The user's own."""


def names_a_prompt(keys: Iterable[str]) -> bool:
    return any(key.strip().lower() in (*_REQUESTS, *_ENVELOPES) for key in keys)


def records_in(value: object) -> list[Any]:
    """The records in a value at the top of a file. A list of messages is one record."""
    if isinstance(value, dict) and not names_a_prompt(value):
        value = next((value[key] for key in _LISTS if isinstance(value.get(key), list)), value)
    return value if isinstance(value, list) and not _is_chat(value) else [value]


def prompt_of(record: object) -> tuple[Prompt | None, list[str]]:
    """The prompt, and what the record holds that it leaves out.

    The prompt is None for a chat in which no user speaks, as scraped sets have.
    """
    try:
        fields = _fields(record)
        prompt = _prompt(fields, _max_tokens(fields))
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise LayoutError(
            f"a message or a tool is malformed ({printable(repr(error))})."
        ) from error
    if prompt is None:
        return None, ["a chat in which no user speaks"]
    if _SURROGATE.search(json.dumps(prompt.chat(), ensure_ascii=False)):
        raise LayoutError("the prompt holds half of a surrogate pair.")
    return prompt, [
        f'the text under "{printable(key)}"'
        for key, value in fields.items()
        if key not in (_request_key(fields), *_TOOLS, *_ANSWERS)
        and any(" " in text and text not in prompt.text for text in _strings(value))
    ]


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value.strip()
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _max_tokens(fields: Json) -> int | None:
    """Logs say "no limit" with 0 or -1."""
    length = str(_first(fields, _LENGTHS) or "").strip() or "0"
    with contextlib.suppress(ValueError):
        if float(length).is_integer() and not length.endswith(".000"):  # That may mark thousands.
            return max(int(float(length)), 0) or None
    raise LayoutError(f"write the output length in digits alone, not as {printable(length)}.")


def _fields(record: object) -> Json:
    if not isinstance(record, dict):
        return {"prompt": record}
    fields = {"_".join(key.lower().split()): value for key, value in record.items()}
    if not fields.keys() & _REQUESTS and (inner := _first(fields, _ENVELOPES)):
        return _fields(_parsed(inner))
    return fields


def _request_key(fields: Json) -> str:
    if not (keys := [key for key in _REQUESTS if key in fields]):
        raise LayoutError(
            f"expected a string, or one of the keys {', '.join(_REQUESTS)}. "
            f"The keys here are: {printable(', '.join(fields)) or 'none'}."
        )
    return next((key for key in keys if fields[key]), keys[0])


def _prompt(fields: Json, max_tokens: int | None) -> Prompt | None:
    key = _request_key(fields)
    value = _parsed(fields[key]) if key in _CHATS else fields[key]
    if key in _TASKS and isinstance(value, list) and value and not _is_chat(value):
        value = value[0]  # Later turns would need the answers to earlier ones.
    system, tools = _first(fields, _SYSTEM), _parsed(_first(fields, _TOOLS))
    history = _history(_parsed(fields.get("history")))
    if key not in _CHATS and not _is_chat(value):
        if not isinstance(value, str) or not value.strip():
            raise LayoutError(f'expected a string, not empty, or a list of messages as "{key}".')
        material = [fields[name] for name in _MATERIAL if name != key and fields.get(name)]
        if key in _WHOLE_PROMPTS:  # It may hold them already, and a log's are no text.
            material = [each for each in material if isinstance(each, str) and each not in value]
        value = "\n\n".join([value, *map(_lines, material)])
        if not (system or tools or history):
            return Prompt(value, max_tokens=max_tokens)
        value = [*history, {"role": "user", "content": value}]
    if not isinstance(value, list):
        raise LayoutError(f'expected a list of messages as "{key}".')
    messages = _messages([{"role": "system", "content": system}, *value] if system else value)
    while messages and messages[-1]["role"] not in ("user", "tool"):
        messages.pop()  # The server is to give the last answer.
    if not any(each["role"] == "user" and each["content"].strip() for each in messages):
        return None
    text = "\n\n".join(each["content"] for each in messages if each["content"])
    tools = [tools] if isinstance(tools, dict) else tools
    return Prompt(text, messages, [_tool(each) for each in tools or ()] or None, max_tokens)


def _history(turns: Any) -> list[Json]:
    """Alpaca's earlier turns are pairs of a question and its answer."""
    if not isinstance(turns, list):
        return []
    pairs = (zip(("user", "assistant"), each, strict=True) for each in turns if type(each) is list)
    return [{"role": role, "content": text} for pair in pairs for role, text in pair]


def _is_chat(value: object) -> bool:
    """A list of records may name a role too, but it has a prompt where a message has content."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and (
        {"role", "content"} <= first.keys() or {"from", "value"} <= first.keys()
    )


def _messages(items: list[Json]) -> list[Json]:
    """Calls join the answer that makes them, and each result names its call."""
    messages: list[Json] = []
    waiting: list[str] = []
    for number, message in enumerate(each for item in items for each in _converted(item)):
        for index, call in enumerate(message.get("tool_calls", ())):
            call["id"] = call["id"] or f"call_{number}_{index}"
            waiting.append(call["id"])
        if message["role"] == "tool":
            known = message["tool_call_id"] = message["tool_call_id"] or [*waiting, "call"][0]
            waiting = [each for each in waiting if each != known]
        only_calls = "tool_calls" in message and not message["content"]
        if only_calls and messages and messages[-1]["role"] == "assistant":
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
        else:
            messages.append(message)
    return messages


def _converted(item: Json) -> Iterator[Json]:
    """From OpenAI's chat and Responses formats, Anthropic's and ShareGPT's."""
    role = str(_first(item, ("role", "from", "type"))).strip().lower()
    content = _first(item, ("content", "value", "output"))
    call_id = _first(item, ("tool_call_id", "call_id", "tool_use_id"))
    if role in ("function_call", "tool_use"):
        calls = _parsed(content) or item
        calls = calls if isinstance(calls, list) else [calls]
        yield {"role": "assistant", "content": "", "tool_calls": [_call(each) for each in calls]}
    elif role in ("function_call_output", "tool_result") or _ROLES.get(role) == "tool":
        yield {"role": "tool", "content": _text(content), "tool_call_id": call_id}
    elif role in _ROLES:
        parts = content if isinstance(content, list) else [content]
        uses = [p for p in parts if isinstance(p, dict) and p.get("type", "").startswith("tool_")]
        text = _text([p for p in parts if p not in uses])
        message: Json = {"role": _ROLES[role], "content": text}
        if reasoning := _first(item, ("reasoning", "reasoning_content")):
            message["reasoning"] = reasoning
        if calls := item.get("tool_calls") or list(filter(None, [item.get("function_call")])):
            message["tool_calls"] = [_call(each) for each in calls]
        inner = [each for use in uses for each in _converted(use)]
        # Results come before what the user says next, and calls after what the model said.
        own = [message] if message["content"] or not inner else []
        yield from [*inner, *own] if message["role"] == "user" else [*own, *inner]
    elif role != "reasoning":
        raise LayoutError(
            f"a message has the unknown role {printable(role)}. "
            f"Its keys are: {printable(', '.join(item))}."
        )


def _call(call: Json) -> Json:
    function = call.get("function", call)
    arguments = _first(function, ("arguments", "input")) or {}
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    function = {"name": function["name"], "arguments": arguments}
    return {"id": _first(call, ("call_id", "id")), "type": "function", "function": function}


def _tool(tool: Json) -> Json:
    if "function" in tool:
        return {"type": "function", "function": dict(tool["function"].items())}
    function = {
        "name": tool["name"],
        "description": tool.get("description"),
        "parameters": _first(tool, ("parameters", "input_schema")),
    }
    return {"type": "function", "function": {key: v for key, v in function.items() if v}}


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(filter(None, map(_text, content)))
    if not isinstance(content, dict):
        return "" if content is None else str(content)
    if "text" in content:
        return str(content["text"])
    kind = str(content.get("type"))
    if re.search("image|audio|video|file|document", kind):
        raise LayoutError(f"a message holds a part of type {printable(kind)}; GLM takes only text.")
    return "" if "thinking" in kind else json.dumps(content, ensure_ascii=False)


def _lines(value: object) -> str:
    return _text(value.get("text", value) if isinstance(value, dict) else value)


def _first(fields: Json, keys: Iterable[str]) -> Any:
    return next((fields[key] for key in keys if fields.get(key) not in (None, "")), None)


def _parsed(value: Any) -> Any:
    """Tables and logs keep JSON in a string."""
    is_json = isinstance(value, str) and value.lstrip()[:1] in ("[", "{")
    return json.loads(value) if is_json else value
