"""Finds the requests in one record of a prompt set, a chat data set, a log or an aiperf file."""

import contextlib
import itertools
import json
import math
import random
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from glmpatch.errors import printable
from glmpatch.evaluation import exchanges, portable
from glmpatch.evaluation import request_bodies as bodies
from glmpatch.evaluation.request_bodies import (
    CHAT,
    MESSAGES,
    RESPONSES,
    Json,
    LayoutError,
    parsed,
    take,
)

LISTS = ("prompts", "data", "requests")
BLOCK_TOKENS = 512  # What one of a Mooncake trace's `hash_ids` stands for.
# The first of each that a record has is used.
_ENVELOPES = ("body", "request", "payload", "request_body", "proxy_server_request")
_CHATS = ("messages", "conversations", "conversation")
_WHOLE_PROMPTS = ("prompt", "text", "texts", "text_input")
_TASKS = ("turns", "payloads", "question", "problem", "instruction", "query", "input")
_REQUESTS = (*_CHATS, *_WHOLE_PROMPTS, *_TASKS)
_SYSTEM = ("system", "system_prompt", "instructions")
_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_SESSIONS = ("session_id", "x_correlation_id", "conversation_id")
_STARTS = (
    *("request_start_ns", "start_time", "starttime", "timestamp_start"),
    *("timestamp", "time", "ts", "created_at"),
)
_ENDS = ("request_end_ns", "end_time", "endtime", "logged_at")
# What evaluation sets keep beside a task, and send with it.
_MATERIAL = ("context", "input", "choices", "options")
# What a record says about the answer is not for the model.
_ANSWERS = ("output", "answer", "answers", "response", "responses", "completion", "solution")
_UNSAID = (
    *_ANSWERS,
    "reference",
    "response_body",
    "headers",
    "request_headers",
    "response_headers",
)
_NUMBERS = (
    *("temperature", "top_p", "top_k", "min_p", "min_tokens", "thinking_token_budget"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)
# Data sets use some of these names for text, so each has its types.
_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("seed", "n", "top_logprobs"), int),
    **dict.fromkeys(("logprobs", "parallel_tool_calls", "continue_final_message"), bool),
    **dict.fromkeys(("add_generation_prompt", "ignore_eos", "enable_thinking"), bool),
    **dict.fromkeys(("reasoning_effort", "cache_salt"), str),
    **dict.fromkeys(("stop", "stop_sequences", "stop_token_ids", "tool_choice"), str | list | dict),
    **dict.fromkeys(("reasoning", "thinking", "chat_template_kwargs", "logit_bias"), dict),
    **dict.fromkeys(("response_format", "structured_outputs", "output_config", "text"), dict),
}
_LONGEST = 10**7


@dataclass(frozen=True, slots=True)
class Prompt:
    """A request, and the `earlier` ones of its conversation."""

    where: str
    packed: bytes  # Its body for `route`, but for the model and the length. Logs are large.
    route: str = CHAT
    is_bare: bool = False  # The record gave a text, and no chat.
    output_tokens: int | None = None
    exact: bool = False  # The answer had that length. Otherwise that was only its limit.
    # A trace has no text, but a length, and an id for each block of it.
    input_tokens: int = 0
    blocks: tuple[int, ...] = ()
    is_addition: bool = False  # The body lacks the conversation so far.
    is_continued: bool = False  # The next request holds all of this one.
    session: str | None = None
    start_s: float | None = None
    end_s: float | None = None
    pause_s: float | None = None
    earlier: tuple["Prompt", ...] = ()

    @property
    def turns(self) -> tuple["Prompt", ...]:
        return (*self.earlier, self)

    def body(self) -> Json:
        return json.loads(zlib.decompress(self.packed))


Own = Sequence[Prompt]
"""The user's own conversations, each as its last request."""


def names_a_prompt(keys: Iterable[str]) -> bool:
    known = (*_REQUESTS, *_ENVELOPES, "input_length")
    return any(_plain(key) in known for key in keys)


def records_in(value: object) -> list[Any]:
    """The records in a value at the top of a file. A list of messages is one record."""
    if isinstance(value, dict) and not names_a_prompt(value):
        filled = [key for key in (*LISTS, *_SYSTEM) if value.get(key)]
        # With a second of these, text would be lost. It is then refused as a record.
        if len(filled) < 2:
            value = next((value[k] for k in (*filled, *LISTS) if type(value.get(k)) is list), value)
    return value if isinstance(value, list) and not _is_chat(value) else [value]


def prompts_in(record: object, where: str, notes: list[str]) -> list[tuple[Prompt, list[Json]]]:
    """Each request with its messages. `notes` gains what the user must know, such as a loss."""
    try:
        if why := exchanges.why_not_replayed(fields := _fields(record)):
            notes.append(why)
            return []
        turns = (_prompt(each, where, notes) for each in _turns(fields, where))
        return [each for each in turns if each]
    except UnicodeEncodeError as error:
        raise LayoutError("the prompt holds half of a surrogate pair.") from error
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise LayoutError(
            f"a message or a tool is malformed ({printable(repr(error))})."
        ) from error


def _plain(key: str) -> str:
    return "_".join(key.lower().split())


def _fields(record: object) -> Json:
    """Of the record and of any body in it. A body that was really sent has a `model`."""
    if not isinstance(record, dict):
        return {"prompt": record}
    fields = {_plain(key): value for key, value in record.items()}
    if len(fields) < len(record):
        raise LayoutError("two keys differ only in their spelling, so one would be lost.")
    if isinstance(about := fields.get("metadata"), dict):
        fields = {
            key: about[key] for key in (*_SESSIONS, *_STARTS, *_ENDS) if key in about
        } | fields
    if exchanges.is_http(fields) and _request_keys(fields) in ([], ["text"]):
        fields |= {"is_http": True, "body": take(fields, "body", "content", "text")}
    if not _request_keys(fields) and (key := next(filter(fields.get, _ENVELOPES), None)):
        inner = parsed(fields.pop(key))
        sent = {"model": None, "envelope": key} if isinstance(inner, dict) else {}
        fields |= sent | _fields(inner)
    for key in ("model_parameters", "extra", "extra_body"):
        fields |= fields.pop(key) if isinstance(fields.get(key), dict) else {}
    return fields


def _request_keys(fields: Json) -> list[str]:
    """The filled ones first. In the Responses API, `text` holds settings."""
    keys = (key for key in _REQUESTS if key in fields and not isinstance(fields[key], dict))
    return sorted(keys, key=lambda key: not fields[key])


def _turns(fields: Json, where: str) -> Iterator[Json]:
    """aiperf and MT-Bench keep a whole conversation in one record."""
    key = next(iter(_request_keys(fields)), None)
    if key not in _TASKS or not isinstance(turns := fields[key], list) or _is_chat(turns, key):
        yield fields
        return
    del fields[key]
    session = take(fields, *_SESSIONS) or where
    for turn in turns or [""]:
        own = _fields(turn) if isinstance(turn, dict) else {"question": turn}
        yield fields | own | {"session_id": session, "is_addition": key != "payloads"}
        fields = {k: v for k, v in fields.items() if k not in (*_SYSTEM, *_MATERIAL, *_STARTS)}


def _prompt(fields: Json, where: str, notes: list[str]) -> tuple[Prompt, list[Json]] | None:
    """None for a chat in which no user speaks, as scraped sets have."""
    if media := [k for k in ("image", "audio", "video") if fields.get(k) or fields.get(f"{k}s")]:
        raise LayoutError(f"the record holds {media[0]}: give only text.")
    if fields.get("previous_response_id"):
        raise LayoutError("its history is not in the log, but only a previous_response_id.")
    tokens, blocks = _trace(fields, where)
    keys = _request_keys(fields)
    if not keys:
        raise LayoutError(
            f"expected a string, or one of the keys {', '.join(_REQUESTS)}. "
            f"The keys here are: {printable(', '.join(fields)) or 'none'}."
        )
    fields["is_addition"] = bool(fields.get("is_addition") or tokens or keys[0] == "text_input")
    if fields["is_addition"] and fields.get("role") not in (None, "user"):
        raise LayoutError(f"a turn must be the user's, not {printable(fields['role'])}.")
    rest = [fields]
    route, body, is_bare = _body(keys[0], fields, rest, notes)
    items = bodies.history(body)
    said = [*bodies.texts_in(items)]
    if not any(each.get("role") == "user" and _speaks(each) for each in items):
        notes.append("left out a chat in which no user speaks")
        return None
    length, limit = _count(exchanges.answer_length(fields)), _count(take(fields, *_LIMITS))
    exact = bool((body.pop("ignore_eos", False) and limit) or length)
    session, pause_ms = take(fields, *_SESSIONS), take(fields, "delay")
    prompt = Prompt(
        where,
        zlib.compress(json.dumps(body, ensure_ascii=False).encode(), 1),
        route,
        is_bare and not tokens,
        length or limit,
        exact,
        tokens,
        blocks,
        fields["is_addition"],
        session=None if session is None else str(session),
        start_s=_time(fields, _STARTS, notes),
        end_s=_time(fields, _ENDS, notes),
        pause_s=None if pause_ms is None else max(0, _number(pause_ms, "the delay")) / 1000,
    )
    for key, value in (pair for each in rest for pair in each.items()):
        is_choice = key in ("a", "b", "c", "d") and value  # It may be a single word.
        if is_choice or (key not in _UNSAID and _has_text(value, said)):
            notes.append(f'left out the text under "{printable(key)}"')
    return prompt, items


def _speaks(message: Json) -> bool:
    return any(text.strip() for text in bodies.texts_in(message))


def _has_text(value: object, said: Sequence[str] = ()) -> bool:
    """Whether there is any that was not `said`. A single word in ASCII is taken for a name."""
    if isinstance(value, list | dict):
        values = value.values() if isinstance(value, dict) else value
        return any(_has_text(each, said) for each in values)
    text = value.strip() if isinstance(value, str) else ""
    return (len(text.split()) > 1 or not text.isascii()) and not any(text in s for s in said)


def _trace(fields: Json, where: str) -> tuple[int, tuple[int, ...]]:
    """The length and the blocks of a record that has no text. It is given a prompt to fill."""
    if any(map(fields.get, _request_keys(fields))):
        return 0, ()
    if not (tokens := _count(take(fields, "input_length"))):
        return 0, ()
    count, rng = math.ceil(tokens / BLOCK_TOKENS), random.Random(f"{where} {fields}")
    blocks = parsed(take(fields, "hash_ids")) or [rng.getrandbits(48) for _ in range(count)]
    if len(blocks) != count:
        raise LayoutError(f"its hash_ids do not stand for {BLOCK_TOKENS} tokens each.")
    fields["prompt"] = "..."
    return tokens, tuple(map(int, blocks))


def _body(key: str, fields: Json, rest: list[Json], notes: list[str]) -> tuple[str, Json, bool]:
    """The route, the body, and whether that is only a text. It takes what it uses from `fields`."""
    value = fields.pop(key)
    value = parsed(value) if key in _CHATS else value
    if key == "texts":  # Each is a string, or has a name and `contents`.
        value = bodies.joined([each if type(each) is str else each["contents"] for each in value])
    is_text = key not in _CHATS and not _is_chat(value, key)
    if is_text:
        value = [{"role": "user", "content": _with_material(key, value, fields)}]
    elif not isinstance(value, list):
        raise LayoutError(f'expected a list of messages as "{key}".')
    items = [*_history(fields), *map(_with_plain_role, value)]
    tools = parsed(take(fields, "tools", "functions", "function")) or []
    tools = [tools] if isinstance(tools, dict) else tools
    is_ours = fields["is_addition"] or (is_text and key != "input")  # No API wrote the messages.
    route = CHAT if is_ours else bodies.route_of(key, items, fields | {"tools": tools})
    system, body = take(fields, *_SYSTEM), _settings(fields)
    if route == RESPONSES:
        items = [*portable.response_items(items, notes)]
    if tools or "model" in fields:  # One screenshot must not cost an agent's whole log.
        items = portable.text_only(route, items, notes)
    if route == CHAT:
        items = bodies.chat_messages(
            [{"role": "system", "content": system}] * bool(system) + items, rest
        )
    elif system:
        body |= {"system": system} if route == MESSAGES else {"instructions": bodies.joined(system)}
    while items and _is_answer(items[-1]) and not body.get("continue_final_message"):
        items.pop()  # The server is to give the last answer.
        notes += ["left out the answer that ends a chat"] * ("model" in fields)
    body["input" if route == RESPONSES else "messages"] = items
    body["tools"] = tools
    if route == MESSAGES:
        portable.settle_messages(body)
    portable.settle_tools(route, body, notes)
    portable.settle_effort(route, body, notes)
    return route, body, is_text and route == CHAT and len(items) == 1 and not tools


def _with_plain_role(item: Json) -> Json:
    """The roles decide the route, so their spelling must not."""
    return item | {"role": _plain(role)} if isinstance(role := item.get("role"), str) else item


def _is_answer(item: Json) -> bool:
    kind = item.get("type") or ""
    return item.get("role") == "assistant" or kind == "reasoning" or kind.endswith("_call")


def _is_chat(value: object, key: str = "") -> bool:
    """A list of records may name a role too, but it has a prompt where a message has content."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and (
        key == "input" or {"role", "content"} <= first.keys() or {"from", "value"} <= first.keys()
    )


def _with_material(key: str, text: object, fields: Json) -> str:
    if not isinstance(text, str) or not text.strip():
        raise LayoutError(f'expected a string, not empty, or a list of messages as "{key}".')
    names = list(filter(fields.get, _MATERIAL))
    if key in _WHOLE_PROMPTS:  # It may hold them already, and a log's are no text.
        names = [name for name in names if type(fields[name]) is str and fields[name] not in text]
    return "\n\n".join([text, *(bodies.joined(fields.pop(name)) for name in names)])


def _history(fields: Json) -> list[Json]:
    """Alpaca's earlier turns are pairs of a question and its answer."""
    turns = parsed(fields.get("history"))
    if not isinstance(turns, list) or not all(isinstance(each, list) for each in turns):
        return []
    fields.pop("history")
    pairs = (zip(("user", "assistant"), each, strict=True) for each in turns)
    return [{"role": role, "content": text} for role, text in itertools.chain(*pairs)]


def _settings(fields: Json) -> Json:
    """A request that was really sent had the server's defaults. Others are greedy."""
    settings: Json = {} if "model" in fields else {"temperature": 0}
    for key in _NUMBERS:
        if (value := take(fields, key)) is not None:
            number = _number(value, key)
            settings[key] = int(number) if number.is_integer() else number
    keys = [key for key, kind in _SETTINGS.items() if isinstance(fields.get(key), kind)]
    keys = [key for key in keys if fields[key] != "" and (key != "n" or "model" in fields)]
    settings |= {key: fields.pop(key) for key in keys}
    if "budget_tokens" in (thinking := settings.get("thinking", {})):
        thinking["budget_tokens"] = _count(thinking["budget_tokens"]) or 0
    return settings


def _number(value: object, name: str) -> float:
    with contextlib.suppress(ValueError):
        # Three zeros after a point may mark thousands.
        if math.isfinite(number := float(str(value))) and not str(value).endswith(".000"):
            return number
    raise LayoutError(f"write {name} in digits alone, not as {printable(value)}.")


def _count(value: object) -> int | None:
    """Logs say "no limit" with 0 or -1."""
    number = _number(str(value or "").strip() or 0, "a length")
    if not number.is_integer() or number > _LONGEST:
        raise LayoutError(f"write a length in digits alone, not as {printable(value)}.")
    return max(int(number), 0) or None


def _time(fields: Json, keys: Sequence[str], notes: list[str]) -> float | None:
    """In seconds. The size of a Unix time shows its unit, and aiperf counts milliseconds."""
    if not (key := next((key for key in keys if fields.get(key) not in (None, "")), None)):
        return None
    text = str(value := fields.pop(key)).strip()
    with contextlib.suppress(LayoutError):
        number = _number(text.removesuffix(".000") if len(text) > 12 else text, "a time")
        if number >= 1e9:
            return number / 1000 ** int(math.log10(number / 1e9) / 3)
        if key == "timestamp" and not isinstance(value, str):  # A spreadsheet may count days.
            is_log = fields.get("envelope") in ("body", "request")
            notes += ['read a small "timestamp" as milliseconds'] * is_log
            return number / 1000
    with contextlib.suppress(ValueError):
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    notes.append(f'left out "{key}", which is neither a Unix time nor in ISO 8601')
    return None
