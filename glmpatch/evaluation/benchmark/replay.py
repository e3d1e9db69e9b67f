"""When each request of a user's log is sent, and with what body."""

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from glmpatch.evaluation.benchmark.streams import Request
from glmpatch.evaluation.client import Client
from glmpatch.evaluation.conversations import whole_body
from glmpatch.evaluation.prompt_layouts import Own, Prompt
from glmpatch.evaluation.request_bodies import CHAT, MESSAGES, RESPONSES, Json, as_chat

CONCURRENCY = 4
DURATION_S = 300.0
_MAX_LIMIT = (
    8  # A logged limit is kept up to this many times the workload's: clients ask for a lot.
)
_EARLY_ENDS = ("stop", "stop_sequences", "stop_token_ids")


@dataclass(frozen=True)
class Pace:
    """Conversations begin at `rate` a second, or `as_logged`, or else when a user is free.

    A run leaves out what is due after `duration_s`. A `short` one also cuts turns and answers.
    """

    rate: float | None = None
    as_logged: bool = False
    duration_s: float = DURATION_S
    short: bool = False

    @property
    def is_open(self) -> bool:
        return bool(self.rate or self.as_logged)


class _Due(NamedTuple):
    turns: tuple[Prompt, ...]  # up to the one that is due
    delay: float
    gap: float
    at_s: float


def _schedule(own: Own, pace: Pace) -> Iterator[_Due]:
    rng = random.Random(0)  # The same arrivals in every run, so that they add no noise.
    first_s = min(each.turns[0].start_s or 0 for each in own)
    duration_s, most = (pace.duration_s / 30, 3) if pace.short else (pace.duration_s, None)
    arrival_s = 0.0
    for conversation in own:
        turns = conversation.turns[:most]
        at_s = (turns[0].start_s or 0) - first_s if pace.as_logged else arrival_s
        arrival_s += rng.expovariate(pace.rate) if pace.rate else 0
        if at_s > duration_s:
            continue
        at_s += min(turns[0].pause_s or 0, duration_s)
        yield _Due(turns[:1], at_s, 0, at_s)
        for number, (before, turn) in enumerate(itertools.pairwise(turns), 2):
            pause_s, gap_s = turn.pause_s or 0, 0.0
            if turn.pause_s is None and turn.start_s is not None and before.start_s is not None:
                if before.end_s is None:  # The log does not show how much of this was a pause.
                    gap_s = turn.start_s - before.start_s
                else:
                    pause_s = max(0, turn.start_s - before.end_s)
            if (at_s := at_s + max(pause_s, gap_s)) > duration_s:
                break
            yield _Due(turns[:number], pause_s, gap_s, at_s)


def in_words(own: Own, pace: Pace, concurrency: int) -> str:
    times = [each.at_s for each in _schedule(own, pace)]
    logged = sum(len(each.turns) for each in own)
    how = "at their logged times" if pace.as_logged else f"{concurrency} at a time"
    how = f"{pace.rate:g} a second" if pace.rate else how
    if logged == len(own) == len(times) and all(each.is_bare for each in own):
        return f"{len(own)} of your prompts, {how}, as chat"
    cut = f" The other {logged - len(times):,} lie beyond --duration or --quick."
    return (
        f"{len(times):,} requests of your {len(own):,} conversations, which begin {how}; "
        f"the waits span {max(times):,.1f} s.{cut * (len(times) < logged)}"
    )


def requests(own: Own, pace: Pace, output_tokens: int, label: str, width: float) -> list[Request]:
    """With one `label` a run, its requests share what they did, and nothing with other runs."""
    found: list[Request] = []
    for due in _schedule(own, pace):
        turn, after = due.turns[-1], len(found) - 1 if due.turns[1:] else None
        most = math.inf if turn.exact and not pace.short else _MAX_LIMIT * output_tokens
        length = int(min(turn.output_tokens or output_tokens, most))
        logged = partial(_body, due.turns, width, length, label)
        request = Request(
            "", length, due.delay, after, gap=due.gap, where=turn.where, logged=logged
        )
        found.append(request)
    return found


def _body(
    turns: tuple[Prompt, ...], width: float, length: int, label: str, client: Client
) -> tuple[str, Json, bool]:
    turn, route, body = turns[-1], turns[-1].route, whole_body(turns, width)
    if client.is_our_vllm:
        body["cache_salt"] = label.strip() + body.get("cache_salt", "")
    else:  # It may lack the route, or ignore a salt.
        route, body = CHAT, _labelled(as_chat(route, body, turn.where), label)
    body["max_output_tokens" if route == RESPONSES else "max_tokens"] = length
    if "min_tokens" in body:
        body["min_tokens"] = min(body["min_tokens"], length)
    if route == MESSAGES and body.get("thinking", {}).get("budget_tokens", 0) >= length:
        body["thinking"] = {"type": "adaptive"}  # vLLM refuses a budget that cannot be reached.
    if not turn.exact:
        return route, body, False
    body = {key: value for key, value in body.items() if key not in _EARLY_ENDS}
    # Tools bring a grammar, after whose end vLLM accepts no draft. So put off that end if we can.
    if client.is_our_vllm and (route == MESSAGES or (route == CHAT and "tools" in body)):
        return route, body | {"min_tokens": length}, False
    is_free = body.get("tool_choice", "auto") in ("auto", "none") and body.get("n", 1) == 1
    return route, body | {"ignore_eos": True}, is_free and "response_format" not in body


def _labelled(chat: Json, label: str) -> Json:
    first = chat["messages"][0]
    is_text = isinstance(first["content"], str)
    first["content"] = (label if is_text else [{"type": "text", "text": label}]) + first["content"]
    for tool in chat.get("tools", ())[:1]:  # Chat templates put them first.
        tool["function"]["description"] = label + (tool["function"].get("description") or "")
    return chat
