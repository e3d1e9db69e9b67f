"""Sends a run's requests, and times the chunks of each answer.

The client of `vllm bench serve` cannot do it: it sends no conversations, and takes a stream that
was cut off or aborted for a whole one. TTFT, ITL and latency mean here what they mean there.
"""

import asyncio
import json
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import IO, Any

import aiohttp

from glmpatch.errors import GlmpatchError
from glmpatch.evaluation.client import Client, ServerError, event_in
from glmpatch.evaluation.request_bodies import CHAT, MESSAGES, RESPONSES, Json

_REQUEST_TIMEOUT_S = 1800
_BROKEN_ENDS = ("abort", "error", "cancelled", "failed")
# Below uvicorn's 5 s, so that no request goes into a connection that is being closed.
_KEEP_ALIVE_S = 3
_BUFFER_BYTES = 2**22  # An event of the Responses API repeats the instructions and the tools.


@dataclass(frozen=True)
class Request:
    """A completion of `prompt`, which is text or token ids, or a chat if there are `messages`.

    It arrives `delay` seconds after the answer to the request whose index is `after`, or else
    after a user is free for it. With `exact`, the answer must have just `output_tokens`.
    It also waits until `gap` seconds after that earlier request was sent.

    `logged` replaces the content. It gives the route, the body and `exact` for a server.
    `where` is its place in the log, for errors.
    """

    prompt: str | Sequence[int]
    output_tokens: int
    delay: float = 0.0
    after: int | None = None
    _: KW_ONLY
    messages: Sequence[dict[str, Any]] = ()
    tools: Sequence[dict[str, Any]] = ()
    exact: bool = True
    gap: float = 0.0
    where: str = ""
    logged: Callable[[Client], tuple[str, Json, bool]] | None = None


@dataclass
class Stream:
    """One answer. `sent` and `chunks` are seconds from the start of the run."""

    sent: float = 0.0
    chunks: list[float] = field(default_factory=list)
    input_tokens: int = 0
    cached_tokens: int = 0  # vLLM says so only with --enable-prompt-tokens-details.
    output_tokens: int = 0
    finish_reason: str | None = None

    @property
    def latency_s(self) -> float:
        return self.chunks[-1] - self.sent


def send(client: Client, requests: Sequence[Request], users: int | None = None) -> list[Stream]:
    """The answers, in the requests' order. Any request that fails, fails the run.

    A user takes a request and all that follow it, and then the next. With no limit on `users`,
    every delay counts from the start, and so is an arrival time.
    """
    # Bodies are made before the clock starts, and a log's may not fit in memory.
    with tempfile.TemporaryFile() as file:
        try:
            stored = [_store(file, client, request) for request in requests]
            file.flush()
        except OSError as error:
            raise GlmpatchError(f"Cannot keep the run's requests in TMPDIR: {error}") from error
        return _send(client, requests, stored, users)


@dataclass(frozen=True)
class _Stored:
    route: str
    read: Callable[[], bytes]
    exact_tokens: int | None


def _store(file: IO[bytes], client: Client, request: Request) -> _Stored:
    route, body, exact = request.logged(client) if request.logged else _own_body(request)
    body |= {"model": client.model, "stream": True}
    if route not in (MESSAGES, RESPONSES):
        body["stream_options"] = {"include_usage": True}
    offset, size = file.tell(), file.write(json.dumps(body).encode())
    read = partial(os.pread, file.fileno(), size, offset)
    return _Stored(route, read, request.output_tokens if exact else None)


def _own_body(request: Request) -> tuple[str, Json, bool]:
    body: Json = {"max_tokens": request.output_tokens, "temperature": 0}
    body |= {"messages": request.messages} if request.messages else {"prompt": request.prompt}
    if request.tools:
        body["tools"] = request.tools
    if request.exact:
        body["ignore_eos"] = True
    return CHAT if request.messages else "/v1/completions", body, request.exact


def _send(
    client: Client, requests: Sequence[Request], stored: Sequence[_Stored], users: int | None
) -> list[Stream]:
    streams, errors = [Stream() for _ in requests], []
    followers = defaultdict(list)
    for index, request in enumerate(requests):
        followers[request.after].append(index)
    waiting, start = iter(followers[None]), time.perf_counter()

    async def ask(session: aiohttp.ClientSession, index: int, earliest: float = 0) -> None:
        request, stream = requests[index], streams[index]
        await asyncio.sleep(max(request.delay, earliest + start - time.perf_counter()))
        async with asyncio.timeout(_REQUEST_TIMEOUT_S):
            problem = await _read(session, client.url, stored[index], stream, start)
        if problem := problem or _incomplete(stream, stored[index].exact_tokens):
            errors.append(client.quote(problem) + f" (your {request.where})" * bool(request.where))
        later = (ask(session, each, stream.sent + requests[each].gap) for each in followers[index])
        await asyncio.gather(*later)

    async def user(session: aiohttp.ClientSession) -> None:
        for index in waiting:
            await ask(session, index)

    async def run() -> None:
        async with aiohttp.ClientSession(
            headers=client.headers | {"Content-Type": "application/json"},
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
            timeout=aiohttp.ClientTimeout(total=None),
            read_bufsize=_BUFFER_BYTES,
            trust_env=not client.is_local,  # A proxy cannot reach our loopback.
        ) as session:
            await asyncio.gather(*(user(session) for _ in range(users or len(followers[None]))))

    try:
        asyncio.run(run())
    except TimeoutError as error:
        raise ServerError(f"A request did not end within {_REQUEST_TIMEOUT_S:g} s.") from error
    if errors:
        raise ServerError(f"{len(errors)} of {len(requests)} requests failed: {errors[0]}")
    return streams


async def _read(
    session: aiohttp.ClientSession, url: str, stored: _Stored, stream: Stream, start: float
) -> str | None:
    """Fill in `stream`. Returns what went wrong, if anything did."""
    body, note = stored.read(), _NOTES.get(stored.route, _note_choices)
    stream.sent = time.perf_counter() - start
    try:
        async with session.post(url + stored.route, data=body) as response:
            if not response.ok:
                return f"HTTP {response.status}: {await response.text(errors='replace')}"
            async for line in response.content:
                if event := event_in(line):
                    note(event, stream, time.perf_counter() - start)
    except ServerError as error:
        return f"its stream broke off with {error}"
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
        return f"the connection failed or broke off: {error}"
    except (ValueError, TypeError, AttributeError, LookupError):
        return "its stream is not in the API's format"
    return None


def _note_choices(event: Json, stream: Stream, now: float) -> None:
    for choice in event.get("choices") or ():
        stream.finish_reason = choice.get("finish_reason") or stream.finish_reason
        # A chat opens with a chunk that names the role, and may close with an empty one.
        filled = {key for key, value in (choice.get("delta") or {}).items() if value}
        closing = stream.finish_reason and stream.chunks and not (filled or choice.get("text"))
        if not closing and (filled != {"role"} or stream.finish_reason):
            stream.chunks.append(now)
    if usage := event.get("usage"):
        stream.input_tokens = int(usage["prompt_tokens"])
        stream.output_tokens = int(usage["completion_tokens"])
        stream.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0


def _note_message(event: Json, stream: Stream, now: float) -> None:
    delta = event.get("delta") or {}
    if event["type"] == "content_block_delta" and delta["type"] != "signature_delta":
        stream.chunks.append(now)
    elif event["type"] == "message_delta":
        stream.finish_reason, usage = delta.get("stop_reason"), event["usage"]
        stream.input_tokens = sum(n or 0 for key, n in usage.items() if "input_tokens" in key)
        stream.cached_tokens = usage.get("cache_read_input_tokens") or 0
        _end(stream, usage["output_tokens"], now)


def _note_response(event: Json, stream: Stream, now: float) -> None:
    if event["type"].endswith(".delta"):
        stream.chunks.append(now)
    elif usage := (event.get("response") or {}).get("usage"):
        stream.finish_reason = event["response"]["status"]
        stream.input_tokens = usage["input_tokens"]
        stream.cached_tokens = usage["input_tokens_details"]["cached_tokens"]
        _end(stream, usage["output_tokens"], now)


def _end(stream: Stream, output_tokens: int, now: float) -> None:
    """An answer may be only markup, which gives no event."""
    stream.output_tokens, stream.chunks = output_tokens, stream.chunks or [now]


_NOTES = {MESSAGES: _note_message, RESPONSES: _note_response}


def _incomplete(stream: Stream, exact_tokens: int | None) -> str | None:
    if stream.finish_reason in _BROKEN_ENDS:
        return f"its stream broke off, with the reason {stream.finish_reason}"
    if not (stream.chunks and stream.output_tokens > 0):
        return "its stream broke off, or the server does not report its usage"
    if exact_tokens is None:
        return None if stream.finish_reason else "its stream broke off before a finish reason"
    if stream.output_tokens != exact_tokens:
        return (
            f"it got {stream.output_tokens} of {exact_tokens} tokens: its stream broke "
            "off, or the server does not honour ignore_eos"
        )
    return None
