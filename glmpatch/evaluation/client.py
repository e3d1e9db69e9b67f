"""A small client for OpenAI-compatible servers, whose every failure names its cause."""

import contextlib
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

import requests
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from glmpatch.errors import GlmpatchError, printable
from glmpatch.host.secrets import hide
from glmpatch.patching.checks import VLLM_VERSION

_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_CONNECT_TIMEOUT_S = 10
_DONE = b"[DONE]"
_KEY_HINT = (
    " Give the server's key with --api-key. OPENAI_API_KEY goes only to a server on this machine,"
    " or to the one in OPENAI_BASE_URL."
)
_HINTS = {
    401: _KEY_HINT,
    403: _KEY_HINT,
    503: " It may still be starting.",
}


class ServerError(GlmpatchError):
    """The server is unreachable, refused a request (`status` is set) or answered nonsense."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def base_url(url: str) -> str:
    """Return the server's root, whether or not `url` ends in /v1."""
    try:
        parts = urlsplit(url.strip())
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        shown = hide(url if "://" in url else url.rpartition("@")[2].partition("?")[0])
        raise GlmpatchError(f"{shown!r} is not a server's URL, such as http://127.0.0.1:8000.")
    if parts.username or parts.password or parts.query:
        raise GlmpatchError("The URL ends up in reports: give the key with --api-key instead.")
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return f"{parts.scheme}://{parts.netloc}{path.removesuffix('/v1')}"


@dataclass
class Client:
    """One server. Safe to use from several threads."""

    url: str
    api_key: str | None = field(default=None, repr=False)
    served_name: str | None = None
    timeout_s: float = 600

    def __post_init__(self) -> None:
        self.url = base_url(self.url)
        self.api_key = (self.api_key or "").strip() or None
        if self.api_key and not (self.api_key.isascii() and self.api_key.isprintable()):
            raise GlmpatchError("The API key holds characters that an HTTP header cannot carry.")

    @property
    def is_local(self) -> bool:
        return urlsplit(self.url).hostname in _LOOPBACK

    @cached_property
    def card(self) -> dict[str, Any]:
        """The model's entry in /v1/models."""
        listed = self.json("/v1/models").get("data")
        cards = [c for c in listed if isinstance(c, dict)] if isinstance(listed, list) else []
        for card in cards:
            if isinstance(card.get("id"), str) and self.served_name in (None, card["id"]):
                return card
        names = printable([card.get("id") for card in cards])
        raise ServerError(f"{self.url} does not serve {self.served_name or 'a model'}: {names}.")

    @property
    def model(self) -> str:
        return str(self.card["id"])

    @property
    def context(self) -> int | None:
        """The longest sequence that the server takes, where it says."""
        length = self.card.get("max_model_len")
        return length if isinstance(length, int) else None

    @cached_property
    def is_our_vllm(self) -> bool:
        """Whether it is the release that glmpatch supports, whose routes and fields we know."""
        with contextlib.suppress(ServerError):
            return str(self.json("/version").get("version")).partition("+")[0] == VLLM_VERSION
        return False

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}

    def quote(self, text: object) -> str:
        """What the server said, fit for a message. It may have repeated our key."""
        return printable(hide(str(text), [self.api_key]))

    def request(self, path: str, body: Mapping[str, Any] | None = None) -> bytes:
        """GET `path`, or POST `body` to it with the model's name added."""
        payload = None if body is None else {"model": self.model, **body}
        try:
            with requests.Session() as session:
                session.trust_env = not self.is_local  # A proxy cannot reach our loopback.
                response = session.request(
                    "GET" if body is None else "POST",
                    self.url + path,
                    json=payload,
                    headers=self.headers,
                    timeout=(_CONNECT_TIMEOUT_S, self.timeout_s),
                )
        except requests.RequestException as error:
            cause = self.quote(_root_cause(error))
            raise ServerError(f"No answer from {self.url}{path}: {cause}") from error
        if not response.ok:
            status = response.status_code
            detail = f"HTTP {status}: {self.quote(response.text)}{_HINTS.get(status, '')}"
            raise ServerError(f"{self.url}{path} answered {detail}", status)
        return response.content

    def json(self, path: str, body: Mapping[str, Any] | None = None) -> dict[str, Any]:
        content = self.request(path, body)
        with self._reading(path):
            return _object_in(content)

    def optional(self, path: str, body: Mapping[str, Any]) -> dict[str, Any]:
        """Empty if the server lacks that route, as it may any that is not OpenAI's."""
        try:
            return self.json(path, body)
        except ServerError as error:
            if error.status not in (404, 405, 501):
                raise
        return {}

    def choice(self, path: str, body: Mapping[str, Any], *, streamed: bool) -> dict[str, Any]:
        """The answer as one flat choice with every field. A stream must end properly."""
        if not streamed:
            return _merged([self.json(path, body)])
        content = self.request(path, {**body, "stream": True})
        with self._reading(path):
            events = [event for line in content.splitlines() if (event := event_in(line))]
        if not content.rstrip().endswith(_DONE):
            raise ServerError(f"The stream from {self.url}{path} ended without [DONE].")
        return _merged(events)

    def counters(self) -> Counter[str]:
        """The counters in /metrics, summed over their labels. Empty if there are none to read."""
        totals: Counter[str] = Counter()
        for sample in self.samples():
            if sample.name.endswith("_total"):
                totals[sample.name] += int(sample.value)
        return totals

    def samples(self) -> list[Sample]:
        """The finite values in /metrics. Empty if there are none to read."""
        with contextlib.suppress(ServerError, ValueError):
            families = text_string_to_metric_families(self.request("/metrics").decode())
            return [s for family in families for s in family.samples if math.isfinite(s.value)]
        return []

    @contextlib.contextmanager
    def _reading(self, path: str) -> Iterator[None]:
        try:
            yield
        except ServerError as error:
            raise ServerError(f"{self.url}{path} gave {self.quote(error)}") from None


def event_in(line: bytes) -> dict[str, Any] | None:
    """The event on one line of a stream, if any. An error is for `Client.quote`."""
    data = line.removeprefix(b"data:").strip()
    return _object_in(data) if line.startswith(b"data:") and data != _DONE else None


def _object_in(content: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(answer := json.loads(content), dict) and not answer.get("error"):
            return answer
    raise ServerError(f"no usable answer: {content.decode(errors='replace')}")


def _merged(events: Iterable[dict[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {"text": "", "reasoning": "", "content": "", "finish_reason": None}
    merged |= {"prompt_token_ids": [], "token_ids": [], "tool_calls": []}
    for event in events:
        for choice in event["choices"]:
            part = event | choice | (choice.get("message") or choice.get("delta") or {})
            part["reasoning"] = part.get("reasoning") or part.get("reasoning_content")
            for name in filter(part.get, merged):
                is_piece = name not in ("prompt_token_ids", "finish_reason")
                merged[name] = merged[name] + part[name] if is_piece else part[name]
    return merged


def _root_cause(error: BaseException) -> BaseException:
    while error.__context__ is not None:
        error = error.__context__
    return error
