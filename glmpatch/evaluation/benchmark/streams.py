"""Sends a run's requests, and times the chunks of each answer.

The client of `vllm bench serve` cannot do it: it sends no conversations, and takes a stream that
was cut off or aborted for a whole one. TTFT, ITL and latency mean here what they mean there.
"""

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import aiohttp

from glmpatch.evaluation.client import Client, ServerError, event_in

_RUN_TIMEOUT_S = 1800
_BROKEN_ENDS = ("abort", "error")
# Below uvicorn's 5 s, so that no request goes into a connection that is being closed.
_KEEP_ALIVE_S = 3
_BUFFER_BYTES = 2**20


@dataclass(frozen=True)
class Request:
    """A completion of `prompt`, which is text or token ids, or a chat if there are `messages`.

    It arrives `delay` seconds after the answer to the request whose index is `after`, or else
    after a user is free for it. With `exact`, the answer must have just `output_tokens`.
    """

    prompt: str | Sequence[int]
    output_tokens: int
    delay: float = 0.0
    after: int | None = None
    _: KW_ONLY
    messages: Sequence[dict[str, Any]] = ()
    tools: Sequence[dict[str, Any]] = ()
    exact: bool = True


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
    bodies = [_body(client, request) for request in requests]
    streams, errors = [Stream() for _ in requests], []
    followers = defaultdict(list)
    for index, request in enumerate(requests):
        followers[request.after].append(index)
    waiting, start = iter(followers[None]), time.perf_counter()

    async def ask(session: aiohttp.ClientSession, index: int) -> None:
        request, stream = requests[index], streams[index]
        await asyncio.sleep(request.delay)
        path = "/v1/chat/completions" if request.messages else "/v1/completions"
        problem = await _read(session, client.url + path, bodies[index], stream, start)
        if problem := problem or _incomplete(request, stream):
            errors.append(client.quote(problem))
        await asyncio.gather(*(ask(session, each) for each in followers[index]))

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
        asyncio.run(asyncio.wait_for(run(), _RUN_TIMEOUT_S))
    except TimeoutError as error:
        raise ServerError(f"The run did not end within {_RUN_TIMEOUT_S:g} s.") from error
    if errors:
        raise ServerError(f"{len(errors)} of {len(requests)} requests failed: {errors[0]}")
    return streams


def _body(client: Client, request: Request) -> bytes:
    body: dict[str, Any] = {
        "model": client.model,
        "max_tokens": request.output_tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    body |= {"messages": request.messages} if request.messages else {"prompt": request.prompt}
    if request.tools:
        body["tools"] = request.tools
    if request.exact:
        body["ignore_eos"] = True
    return json.dumps(body).encode()


async def _read(
    session: aiohttp.ClientSession, url: str, body: bytes, stream: Stream, start: float
) -> str | None:
    """Fill in `stream`. Returns what went wrong, if anything did."""
    stream.sent = time.perf_counter() - start
    try:
        async with session.post(url, data=body) as response:
            if not response.ok:
                return f"HTTP {response.status}: {await response.text(errors='replace')}"
            async for line in response.content:
                if event := event_in(line):
                    _note(event, stream, time.perf_counter() - start)
    except ServerError as error:
        return f"its stream broke off with {error}"
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
        return f"the connection failed or broke off: {error}"
    except (ValueError, TypeError, AttributeError, LookupError):
        return "its stream is not in OpenAI's format"
    return None


def _note(event: dict[str, Any], stream: Stream, now: float) -> None:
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


def _incomplete(request: Request, stream: Stream) -> str | None:
    if stream.finish_reason in _BROKEN_ENDS:
        return f"its stream broke off, with the reason {stream.finish_reason}"
    if not (stream.chunks and stream.output_tokens > 0):
        return "its stream broke off, or the server does not report its usage"
    if not request.exact:
        return None if stream.finish_reason else "its stream broke off before a finish reason"
    if stream.output_tokens != request.output_tokens:
        return (
            f"it got {stream.output_tokens} of {request.output_tokens} tokens: its stream broke "
            "off, or the server does not honour ignore_eos"
        )
    return None
