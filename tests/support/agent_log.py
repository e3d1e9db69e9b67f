"""A small log of agents at work, in the bodies that each API's clients send."""

import json
import random
from datetime import UTC, datetime, timedelta

from glmpatch.evaluation import texts

ROUTES = ("/v1/chat/completions", "/v1/messages", "/v1/responses")
RULES = texts.write(texts.sentence, random.Random(0), 800)
TURNS = 3
_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
_READ = {"name": "read", "description": "Read a file."}
_MARK = {"cache_control": {"type": "ephemeral"}}


def chat(task, results):
    messages = [{"role": "system", "content": RULES}, {"role": "user", "content": task}]
    for n, result in enumerate(results):
        function = {"name": "read", "arguments": json.dumps({"path": f"{n}.py"})}
        call = {"id": f"c{n}", "type": "function", "function": function}
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": f"c{n}", "content": result})
    tools = [{"type": "function", "function": _READ | {"parameters": _SCHEMA}}]
    return {"messages": messages, "tools": tools, "max_completion_tokens": 32_000}


def claude(task, results):
    """Its billing line differs by request, and its cache mark moves to the last message."""
    messages = [{"role": "user", "content": [{"type": "text", "text": task}]}]
    for n, result in enumerate(results):
        thought = {"type": "thinking", "thinking": "Look first.", "signature": "s"}
        use = {"type": "tool_use", "id": f"c{n}", "name": "read", "input": {"path": f"{n}.py"}}
        answer = {"type": "tool_result", "tool_use_id": f"c{n}", "content": result}
        messages.append({"role": "assistant", "content": [thought, use]})
        messages.append({"role": "user", "content": [answer]})
    messages[-1]["content"][-1] |= _MARK
    billing = f"x-anthropic-billing-header: cch={len(task)}{len(results)};"
    return {
        "system": [{"type": "text", "text": billing}, {"type": "text", "text": RULES} | _MARK],
        "messages": messages,
        "tools": [_READ | {"input_schema": _SCHEMA}],
        "thinking": {"type": "enabled", "budget_tokens": 31_999},
        "max_tokens": 32_000,
    }


def codex(task, results):
    items = [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": task}]}]
    for n, result in enumerate(results):
        items += [
            {"type": "reasoning", "summary": [], "encrypted_content": "c2VhbGVk"},
            {"type": "custom_tool_call", "call_id": f"c{n}", "name": "amend", "input": f"{n}.py"},
            {"type": "custom_tool_call_output", "call_id": f"c{n}", "output": result},
        ]
    return {
        "instructions": RULES,
        "input": items,
        "tools": [
            {"type": "function", **_READ, "parameters": _SCHEMA, "strict": False},
            {"type": "custom", "name": "amend", "description": "Change a file."},
        ],
        "tool_choice": "auto",
        "reasoning": {"effort": "high"},
        "text": {"verbosity": "low"},
        "store": False,
    }


def records(conversations=3):
    """In the order of time. Conversations take turns on the routes, and name no session."""
    found, rng = [], random.Random(1)
    for number in range(conversations):
        task, *results = (texts.write(texts.function, rng, 400) for _ in range(TURNS))
        for turn in range(TURNS):
            body = (chat, claude, codex)[number % 3](task, results[:turn])
            when = datetime(2026, 5, 4, tzinfo=UTC) + timedelta(seconds=0.04 * number + 0.1 * turn)
            found.append(
                {
                    "timestamp": when.isoformat(timespec="milliseconds"),
                    "request": body | {"model": "logged", "temperature": 0.6, "top_p": 0.95},
                    "response": {"usage": {"output_tokens": 40 + 8 * turn}},
                }
            )
    return sorted(found, key=lambda record: record["timestamp"])


def write(path, logged):
    path.write_text("".join(json.dumps(each) + "\n" for each in logged))
    return path
