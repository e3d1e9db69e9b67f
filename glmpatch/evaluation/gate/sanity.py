"""Checks that need no reference: the API works, and real weights give sensible answers."""

import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import jsonschema

from glmpatch.errors import printable
from glmpatch.evaluation import texts
from glmpatch.evaluation.client import Client, ServerError
from glmpatch.evaluation.gate import acceptance
from glmpatch.evaluation.gate.routes import Route, to_chat, to_messages, to_responses
from glmpatch.host.secrets import hide

_NEEDLE_DISTANCE = 36_000  # Tokens after the needle; an estimate, so well beyond 32K.
_NEEDLE = "731954"
_NEEDLE_PROMPT = int(1.05 * _NEEDLE_DISTANCE)
# Room for an answer, and options. If thinking fills the first, the second asks for less of it.
_ATTEMPTS: tuple[tuple[int, dict[str, Any]], ...] = (
    (8192, {}),
    (32_768, {"chat_template_kwargs": {"enable_thinking": False, "reasoning_effort": "low"}}),
)
_GREETING = [{"role": "user", "content": "Say hello."}]
_QUESTIONS = {
    "What is the capital of France? Answer in one word.": "paris",
    "What is 17 + 25? Answer with the number only.": "42",
}
_TOOL = {
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}
_TOOLS = [{"type": "function", "function": _TOOL}]
_WEATHER = "What is the weather in Lisbon right now? Use the tool."
_TRIP = {
    "type": "object",
    "properties": {
        "stops": {"type": "array", "items": {"type": "string"}, "minItems": 4, "maxItems": 4},
        "by": {"enum": ["ferry", "train"]},
    },
    "required": ["stops", "by"],
    "additionalProperties": False,
}
_TRIP_PATTERN = r'\{"stops": \[("[a-z ]{8,16}", ){3}"[a-z ]{8,16}"\], "by": "(ferry|train)"\}'


@dataclass(frozen=True)
class Check:
    name: str
    outcome: Literal["passed", "failed", "not applicable"]
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.name:20}{self.outcome}{': ' if self.detail else ''}{self.detail}"


class NotApplicableError(Exception):
    """A check cannot say anything about this server."""


def run_check(name: str, check: Callable[[], object]) -> Check:
    """`check` raises if it fails. If it returns text, that is reported."""
    try:
        found = check()
    except NotApplicableError as reason:
        return Check(name, "not applicable", str(reason))
    except ServerError as error:
        return Check(name, "failed", str(error))
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        return Check(name, "failed", f"not in the API's format: {printable(repr(error))}")
    return Check(name, "passed", printable(found) if isinstance(found, str) else "")


def run_checks(client: Client, *, synthetic: bool) -> Iterator[Check]:
    checks = _API_CHECKS | {"structured output": partial(_structured_output, synthetic=synthetic)}
    for name, check in (checks | _MEANING_CHECKS).items():
        if synthetic and name in _MEANING_CHECKS:
            yield Check(name, "not applicable", "the weights are synthetic")
        else:
            found = run_check(name, partial(check, client))
            yield replace(found, detail=hide(found.detail, [client.api_key]))


def _expect(condition: object, problem: str, answer: object) -> None:
    if not condition:
        raise ServerError(f"{problem}: {printable(answer)}")


def _health(client: Client) -> None:
    try:
        client.request("/health")
    except ServerError as error:
        if error.status == 404:
            raise NotApplicableError("the server has no /health") from error
        raise


def _completions(client: Client) -> None:
    body = {"prompt": "The ferry left the harbour", "max_tokens": 16, "temperature": 0}
    choice = client.json("/v1/completions", body)["choices"][0]
    _expect(choice["text"], "empty output", choice)


def _greeting(client: Client, route: Route = to_chat, *, streamed: bool) -> None:
    request = {"messages": _GREETING, "max_tokens": 16, "temperature": 0}
    answer = route(client, request, streamed=streamed)
    # A short answer may end before the model has finished reasoning.
    _expect(answer["reasoning"] or answer["content"], "empty output", answer)
    _expect(answer["finish_reason"], "no finish reason", answer)


def _request(question: str, *later: dict[str, Any], **options: object) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": question}, *later], **options}


def _ask(
    client: Client, request: dict[str, Any], route: Route = to_chat, *, streamed: bool = False
) -> dict[str, Any]:
    for room, options in _ATTEMPTS:
        # With no limit, a server leaves all that its context has.
        fits = client.context is None or client.context > _NEEDLE_PROMPT + room
        body = options | request | {"temperature": 0} | ({"max_tokens": room} if fits else {})
        answer = route(client, body, streamed=streamed)
        if not (answer["reasoning"] and answer["finish_reason"] == "length"):
            break
    return answer


def _expect_answer(
    client: Client, request: dict[str, Any], expected: str, route: Route = to_chat
) -> None:
    content = _ask(client, request, route)["content"]
    _expect(expected in content.lower(), f'the answer lacks "{expected}"', content)


def _coherence(client: Client) -> None:
    for question, expected in _QUESTIONS.items():
        _expect_answer(client, _request(question), expected)


def _json_object(text: str, problem: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    _expect(isinstance(value, dict), problem, text)
    return dict(value)


def _tool_call(client: Client, route: Route = to_chat, *, streamed: bool) -> None:
    """With MTP, several tokens arrive at once, and a parser may lose or repeat a piece."""
    answer = _ask(client, _request(_WEATHER, tools=_TOOLS), route, streamed=streamed)
    calls, text = answer["tool_calls"], answer["content"]
    _expect(calls, "no tool was called", text)
    _expect("<tool_call>" not in text and "<arg_" not in text, "markup leaked as text", text)
    _expect(calls[0].get("id"), "the call has no id", calls[0])
    first = (
        [call for call in calls if call["index"] == calls[0]["index"]] if streamed else calls[:1]
    )
    pieces = [call.get("function") or {} for call in first]
    name, arguments = ("".join(p.get(key) or "" for p in pieces) for key in ("name", "arguments"))
    city = _json_object(arguments, "the arguments are no JSON object").get("city")
    is_right = name == _TOOL["name"] and "lisb" in str(city).lower()
    _expect(is_right, "wrong call", f"{name}({arguments})")
    _expect(answer["finish_reason"] == "tool_calls", "wrong finish reason", answer["finish_reason"])


def _tool_result(client: Client, route: Route = to_chat) -> None:
    function = {"name": _TOOL["name"], "arguments": '{"city": "Lisbon"}'}
    call = {"id": "call_1", "type": "function", "function": function}
    request = _request(
        _WEATHER,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": '{"celsius": 23, "sky": "clear"}'},
        tools=_TOOLS,
    )
    _expect_answer(client, request, "23", route)


def _other_route(client: Client, route: Route, *, tools: bool) -> None:
    try:
        for streamed in (False, True):
            (_tool_call if tools else _greeting)(client, route, streamed=streamed)
        if tools:
            _tool_result(client, route)
    except ServerError as error:
        if error.status in (404, 405, 501):
            raise NotApplicableError("the server lacks that route") from error
        raise


def _structured_output(client: Client, *, synthetic: bool) -> str:
    """The grammar must hold across drafts, and begin where the reasoning ends."""
    options: dict[str, object] = {
        "response_format": {"type": "json_schema", "json_schema": {"name": "trip", "schema": _TRIP}}
    }
    if synthetic:  # Noise would never stop reasoning, or writing the white space that JSON allows.
        options = {
            "structured_outputs": {"regex": _TRIP_PATTERN},
            "chat_template_kwargs": {"enable_thinking": False},
        }
    before = acceptance.read_counters(client)
    message = _ask(client, _request("Plan a trip of four stops from Lisbon, in JSON.", **options))
    drafts = acceptance.between(before, acceptance.read_counters(client))
    text = message["content"]
    try:
        jsonschema.validate(_json_object(text, "the answer is no JSON object"), _TRIP)
    except jsonschema.ValidationError as error:
        raise ServerError(f"the answer breaks its schema: {printable(error.message)}") from error
    return (
        f"with MTP, over {drafts[0].verified} steps" if drafts else "the server counted no drafts"
    )


def _needle(client: Client) -> None:
    if client.context is not None and client.context < _NEEDLE_PROMPT + 2048:
        raise NotApplicableError(f"the context is only {client.context:,} tokens")
    rng = random.Random(0)
    width = texts.characters_per_token(client, texts.sentence)
    question = (
        texts.write(texts.sentence, rng, int(500 * width))
        + f"\n\nThe code of the lighthouse safe is {_NEEDLE}.\n\n"
        + texts.write(texts.sentence, rng, int(_NEEDLE_DISTANCE * width))
        + "\n\nWhat is the code of the lighthouse safe? Answer with the digits only."
    )
    _expect_answer(client, _request(question), _NEEDLE)


_API_CHECKS: dict[str, Callable[[Client], object]] = {
    "health": _health,
    "models": lambda client: client.model,
    "completions": _completions,
    "chat": partial(_greeting, streamed=False),
    "streaming": partial(_greeting, streamed=True),
    "messages": partial(_other_route, route=to_messages, tools=False),
    "responses": partial(_other_route, route=to_responses, tools=False),
}
_MEANING_CHECKS: dict[str, Callable[[Client], object]] = {
    "coherent answers": _coherence,
    "tool call": partial(_tool_call, streamed=False),
    "streamed tool call": partial(_tool_call, streamed=True),
    "tool result": _tool_result,
    "tools in messages": partial(_other_route, route=to_messages, tools=True),
    "tools in responses": partial(_other_route, route=to_responses, tools=True),
    "needle": _needle,
}
