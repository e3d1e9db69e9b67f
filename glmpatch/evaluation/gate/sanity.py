"""Checks that need no reference: the API works, and real weights give sensible answers."""

import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from glmpatch.errors import printable
from glmpatch.evaluation import texts
from glmpatch.evaluation.client import Client, ServerError

_NEEDLE_DISTANCE = 36_000  # Tokens after the needle; an estimate, so well beyond 32K.
_NEEDLE = "731954"
_ANSWER_TOKENS = 2048  # Room to reason first.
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


@dataclass(frozen=True)
class Check:
    name: str
    outcome: Literal["passed", "failed", "not applicable"]
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.name:18}{self.outcome}{': ' if self.detail else ''}{self.detail}"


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
        return Check(name, "failed", f"not in OpenAI's format: {printable(repr(error))}")
    return Check(name, "passed", printable(found) if isinstance(found, str) else "")


def run_checks(client: Client, *, synthetic: bool) -> Iterator[Check]:
    for name, check in {**_API_CHECKS, **_MEANING_CHECKS}.items():
        if synthetic and name in _MEANING_CHECKS:
            yield Check(name, "not applicable", "the weights are synthetic")
        else:
            yield run_check(name, partial(check, client))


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


def _said(message: dict[str, Any]) -> str:
    """A short answer may end before the model has finished reasoning."""
    return "".join(message.get(key) or "" for key in ("reasoning", "reasoning_content", "content"))


def _chat(client: Client) -> None:
    body = {"messages": _GREETING, "max_tokens": 16, "temperature": 0}
    message = client.json("/v1/chat/completions", body)["choices"][0]["message"]
    _expect(_said(message), "empty output", message)


def _streaming(client: Client) -> None:
    body = {"messages": _GREETING, "max_tokens": 16, "temperature": 0}
    choices = [c for event in client.events("/v1/chat/completions", body) for c in event["choices"]]
    _expect("".join(_said(choice["delta"]) for choice in choices), "empty output", choices)
    _expect(choices[-1].get("finish_reason"), "no finish reason", choices[-1])


def _ask(client: Client, question: str, **options: object) -> dict[str, Any]:
    body = {
        "messages": [{"role": "user", "content": question}],
        "max_tokens": _ANSWER_TOKENS,
        "temperature": 0,
    }
    return dict(client.json("/v1/chat/completions", body | options)["choices"][0]["message"])


def _expect_answer(client: Client, question: str, expected: str) -> None:
    content = _ask(client, question).get("content") or ""
    _expect(expected in content.lower(), f'the answer lacks "{expected}"', content)


def _coherence(client: Client) -> None:
    for question, expected in _QUESTIONS.items():
        _expect_answer(client, question, expected)


def _tool_call(client: Client) -> None:
    tools = [{"type": "function", "function": _TOOL}]
    message = _ask(client, "What is the weather in Lisbon right now? Use the tool.", tools=tools)
    _expect(message.get("tool_calls"), "no tool was called", message)
    call = message["tool_calls"][0]["function"]
    city = json.loads(call["arguments"])["city"]
    _expect(call["name"] == _TOOL["name"] and "lisb" in city.lower(), "wrong call", call)


def _needle(client: Client) -> None:
    if client.context is not None and client.context < 1.05 * _NEEDLE_DISTANCE + _ANSWER_TOKENS:
        raise NotApplicableError(f"the context is only {client.context:,} tokens")
    rng = random.Random(0)
    width = texts.characters_per_token(client, texts.sentence)
    question = (
        texts.write(texts.sentence, rng, int(500 * width))
        + f"\n\nThe code of the lighthouse safe is {_NEEDLE}.\n\n"
        + texts.write(texts.sentence, rng, int(_NEEDLE_DISTANCE * width))
        + "\n\nWhat is the code of the lighthouse safe? Answer with the digits only."
    )
    _expect_answer(client, question, _NEEDLE)


_API_CHECKS: dict[str, Callable[[Client], object]] = {
    "health": _health,
    "models": lambda client: client.model,
    "completions": _completions,
    "chat": _chat,
    "streaming": _streaming,
}
_MEANING_CHECKS = {"coherent answers": _coherence, "tool call": _tool_call, "needle": _needle}
