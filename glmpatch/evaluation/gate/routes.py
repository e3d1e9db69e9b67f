"""Sends a chat to /v1/messages or /v1/responses, and reads the answer as `Client.choice` does."""

import json
from collections.abc import Callable
from typing import Any

from glmpatch.evaluation.client import Client, ServerError, event_in

Route = Callable[..., dict[str, Any]]
_FINISH_REASONS = {"end_turn": "stop", "max_tokens": "length", "tool_use": "tool_calls"}


def to_chat(client: Client, chat: dict[str, Any], *, streamed: bool) -> dict[str, Any]:
    return client.choice("/v1/chat/completions", chat, streamed=streamed)


def to_messages(client: Client, chat: dict[str, Any], *, streamed: bool) -> dict[str, Any]:
    # This route needs a limit. None is given only where the context is short.
    body = {"max_tokens": (client.context or 0) // 2} | chat
    body["messages"] = [_message(each) for each in chat["messages"]]
    if tools := [tool["function"] for tool in chat.get("tools", ())]:
        body["tools"] = [
            {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]}
            for t in tools
        ]
    answer = _empty()
    if streamed:
        events = _stream(client, "/v1/messages", body, ("message_stop",))
        parts = [event.get("content_block") or event.get("delta") or {} for event in events]
    else:
        message = client.json("/v1/messages", body)
        parts = [*message["content"], message]
    for part in parts:
        answer["reasoning"] += part.get("thinking") or ""
        answer["content"] += part.get("text") or ""
        if part.get("type") == "tool_use":
            _add_call(
                answer, part["id"], part["name"], "" if streamed else json.dumps(part["input"])
            )
        elif part.get("type") == "input_json_delta":
            answer["tool_calls"][-1]["function"]["arguments"] += part["partial_json"]
        elif reason := part.get("stop_reason"):
            answer["finish_reason"] = _FINISH_REASONS.get(reason, reason)
    return answer


def to_responses(client: Client, chat: dict[str, Any], *, streamed: bool) -> dict[str, Any]:
    body = {key: value for key, value in chat.items() if key not in ("messages", "max_tokens")}
    body["input"] = [_item(each) for each in chat["messages"]]
    body["tools"] = [{"type": "function", **tool["function"]} for tool in chat.get("tools", ())]
    body |= {"max_output_tokens": chat.get("max_tokens"), "store": False}
    if streamed:
        ends = ("response.completed", "response.incomplete")
        events = _stream(client, "/v1/responses", body, ends)
        # Codex acts on these, and not on the last event's copy of them.
        items = [each["item"] for each in events if each["type"] == "response.output_item.done"]
        response = events[-1]["response"]
    else:
        response = client.json("/v1/responses", body)
        items = response["output"]
    answer = _empty()
    for item in items:
        if item["type"] == "function_call":
            _add_call(answer, item["call_id"], item["name"], item["arguments"])
        else:
            text = "".join(
                part["text"] for part in item.get("content") or item.get("summary") or ()
            )
            answer["content" if item["type"] == "message" else "reasoning"] += text
    ending = "tool_calls" if answer["tool_calls"] else "stop"
    reasons = {"completed": ending, "incomplete": "length"}
    return answer | {"finish_reason": reasons.get(response["status"])}


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    match turn:
        case {"tool_calls": [{"id": call_id, "function": called}]}:
            use = {"id": call_id, "name": called["name"], "input": json.loads(called["arguments"])}
            return {"role": "assistant", "content": [{"type": "tool_use", **use}]}
        case {"tool_call_id": call_id, "content": content}:
            result = {"type": "tool_result", "tool_use_id": call_id, "content": content}
            return {"role": "user", "content": [result]}
    return turn


def _item(turn: dict[str, Any]) -> dict[str, Any]:
    match turn:
        case {"tool_calls": [{"id": call_id, "function": called}]}:
            return {"type": "function_call", "call_id": call_id, **called}
        case {"tool_call_id": call_id, "content": content}:
            return {"type": "function_call_output", "call_id": call_id, "output": content}
    return turn


def _stream(client: Client, path: str, body: dict[str, Any], ends: tuple[str, ...]) -> list[Any]:
    lines = client.request(path, body | {"stream": True}).splitlines()
    events = [event for line in lines if (event := event_in(line))]
    if not events or events[-1]["type"] not in ends:
        raise ServerError(f"The stream from {client.url}{path} ended without {ends[0]}.")
    return events


def _empty() -> dict[str, Any]:
    return {"reasoning": "", "content": "", "tool_calls": [], "finish_reason": None}


def _add_call(answer: dict[str, Any], call_id: str, name: str, arguments: str) -> None:
    calls, function = answer["tool_calls"], {"name": name, "arguments": arguments}
    calls.append({"index": len(calls), "id": call_id, "function": function})
