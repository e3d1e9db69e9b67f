"""Rewrites a logged body so that stock vLLM takes it, and makes the same prompt of it as we do.

Stock refuses or drops some of what agents send, and the patch `turns` mends only our side.
Each function's `notes` gains what is left out or changed.
"""

from collections.abc import Iterator
from typing import Any

from glmpatch.errors import printable
from glmpatch.evaluation.request_bodies import (
    CHAT,
    MEDIA,
    MESSAGES,
    RESPONSES,
    Json,
    joined,
    tool_for,
)

_ITEMS = (
    *(None, "message", "reasoning", "additional_tools", "tool_search_call", "tool_search_output"),
    *("function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"),
)
_BLOCKS = (
    *("text", "thinking", "redacted_thinking", "tool_use", "tool_result"),
    *("tool_reference", "tool_addition", "tool_removal"),
)
_BILLING = "x-anthropic-billing-header"
_LESSER_EFFORTS = {"minimal", "low", "medium"}


def text_only(route: str, items: list[Json], notes: list[str]) -> list[Json]:
    """A mark stands in for what the model cannot read."""

    def within(holder: Json) -> Json:
        lists = (key for key in ("content", "output") if isinstance(holder.get(key), list))
        return holder | {key: [*map(readable, holder[key])] for key in lists}

    def readable(part: Any) -> Any:
        match part:
            case {"type": "tool_result"}:
                return within(part)
            case {"type": "search_result"} | {"source": {"type": "text" | "content"}}:
                inner = part if part["type"] == "search_result" else part["source"]
                said = within(inner).get("content") or inner.get("data")
                text = joined([part.get("title"), part.get("context"), said])
            case {"type": str(kind)} if MEDIA.search(kind) or (
                route == MESSAGES and kind not in _BLOCKS
            ):
                notes.append(f"left out a part of type {printable(kind, 60)}")
                text = "[Left out.]"
            case _:
                return part
        return {"type": "input_text" if route == RESPONSES else "text", "text": text}

    return [*map(within, items)]


def settle_messages(body: Json) -> None:
    """Stock loses the text beside a billing line or a reference to a tool."""

    def apart(content: Any) -> Iterator[Any]:
        for block in content:
            match block:
                case {"text": str(text)} if text.startswith(_BILLING) and "\n" in text:
                    yield block | {"text": text.partition("\n")[2]}
                case {"type": "tool_result", "content": [_, _, *_] as parts}:
                    tools = [each for each in parts if each["type"] == "tool_reference"]
                    rest = [each for each in parts if each not in tools]
                    yield from (block | {"content": each} for each in (tools, rest) if each)
                case _:
                    yield block

    for holder, key in ((body, "system"), *((each, "content") for each in body["messages"])):
        if isinstance(holder.get(key), list):
            holder[key] = [*apart(holder[key])]


def response_items(items: list[Json], notes: list[str]) -> Iterator[Json]:
    for item in items:
        if (kind := item.get("type")) not in _ITEMS:
            notes.append(f"left out an item of type {printable(kind, 60)}")
            continue
        if item.pop("encrypted_content", None):
            notes.append("left out encrypted reasoning")
        if kind == "custom_tool_call" and (namespace := item.pop("namespace", None)):
            item["name"] = f"{namespace}__{item['name']}"
        # Stock reads only the first part of these.
        parts = item.get("content") or item.get("summary")
        if isinstance(parts, list) and parts:
            texts = [part.get("text") or part.get("refusal") for part in parts]
            if kind == "reasoning":
                item["content"] = [{"type": "reasoning_text", "text": joined(texts)}]
            elif item.get("role") == "assistant":
                item["content"] = [{"type": "output_text", "text": joined(texts)}]
        yield item


def settle_tools(route: str, body: Json, notes: list[str]) -> None:
    """Only those stay that the client runs, and that can be shown as functions."""
    holders = [each for each in (body, *body.get("input", ())) if each.get("tools")]
    for each in holders:
        each["tools"] = [tool_for(route, tool) for tool in _served(route, each["tools"], notes)]
    tools = [tool for each in holders for tool in each["tools"]]
    if route == RESPONSES and all(tool.get("type") != "tool_search" for tool in tools):
        for tool in tools:  # Nothing could load it.
            tool.pop("defer_loading", None)
    if route != CHAT and isinstance(choice := body.get("tool_choice"), dict):
        is_mode = choice.get("type") in ("auto", "any", "none")
        if not (is_mode or choice.get("name", "") in (tool.get("name") for tool in tools)):
            notes.append('left out "tool_choice", which names no one tool that is sent')
            del body["tool_choice"]
    if not tools:
        body.pop("tool_choice", None)
    if not body.get("tools"):
        body.pop("tools", None)


def _served(route: str, tools: list[Json], notes: list[str]) -> Iterator[Json]:
    for tool in tools:
        match tool:
            case {"type": "namespace", "name": name, "tools": members} if route == RESPONSES:
                flat = [each | {"name": f"{name}__{each['name']}"} for each in members]
                for first in flat[:1]:
                    first["description"] = joined([t.get("description") for t in (tool, first)])
                yield from _served(route, flat, notes)
            case {"type": "custom", "format": {"definition": rules}} if route == RESPONSES:
                yield tool | {
                    "description": joined([tool.get("description"), rules]),
                    "format": None,
                }
            case {"type": "tool_search", "execution": "client"} | {"type": "custom", "name": _}:
                yield tool
            case {"type": str(kind)} if kind != "function" and (
                route != CHAT or "name" not in tool
            ):
                notes.append(f"left out a tool of type {printable(kind, 60)}")
            case _:
                yield tool


def settle_effort(route: str, body: Json, notes: list[str]) -> None:
    """Stock gives the most for an effort that the template lacks. Every GLM's has "high"."""
    options, reasoning = body.get("chat_template_kwargs", {}), body.get("reasoning", {})
    if route == CHAT and reasoning.get("effort"):
        body.setdefault("reasoning_effort", reasoning["effort"])
    places = [(each, "reasoning_effort") for each in (body, options)]
    places += [(each, "effort") for each in (reasoning, body.get("output_config", {}))]
    efforts = {str(each.get(key)).lower() for each, key in places if each.get(key)}
    switches = (
        options.get("enable_thinking", options.get("thinking")),
        body.pop("enable_thinking", None),
        reasoning.get("enabled"),
        body.get("thinking", {}).get("type") not in ("disabled", "between_tools"),
    )
    if "none" in efforts or False in switches:
        options["enable_thinking"] = False
        body.pop("thinking", None)  # It would set an effort of its own.
    elif efforts & _LESSER_EFFORTS:
        notes.append('sent a lesser effort as "high", since stock vLLM may take it for the most')
    else:
        return
    for each, key in places:
        each.update({key: "high"} if key in each else {})
    body["chat_template_kwargs"] = options | {"reasoning_effort": "high"}
