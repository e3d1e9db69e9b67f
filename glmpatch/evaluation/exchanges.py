"""What a proxy's log says of a request beside its body: where it went, and how it was answered."""

import contextlib
import re

from glmpatch.evaluation.request_bodies import Json, address, parsed, take

_METHODS = ("POST", "GET", "HEAD", "PUT", "PATCH", "DELETE", "OPTIONS", "CONNECT")
_GENERATES = re.compile(r"/(completions|messages|responses)/?(\?|$)")
_ONLY_READS = re.compile(r"(_tokens|tokenize|embeddings?|moderations?|rerank)/?(\?|$)")
_LENGTHS = ("output_length", "output_tokens", "completion_tokens")
_ANSWERED = (
    *("usage", "response", "responses", "response_body", "body", "body_raw", "content", "text"),
    *("events", "data", "packets", "value"),
)


def is_http(fields: Json) -> bool:
    return fields.get("method") in _METHODS and bool(address(fields))


def why_not_replayed(fields: Json) -> str | None:
    """A proxy also logs sign-ins, whose bodies hold keys. A client sends a failed request again."""
    url = address(fields)
    is_logged = "model" in fields and (url or "envelope" in fields)
    asks = fields.get("method") == "POST" and ("messages" in fields or _GENERATES.search(url))
    if (fields.get("is_http") and not asks) or (is_logged and _ONLY_READS.search(url)):
        return "left out a call that asks for no answer"
    places = (each for each in (fields, fields.get("response")) if isinstance(each, dict))
    states = (str(each.get(key)) for each in places for key in ("status", "status_code"))
    if is_logged and any(re.fullmatch(r"[45]\d\d|failure", each) for each in states):
        return "left out a request that failed"
    return None


def answer_length(value: object) -> object:
    """Wherever a record keeps it. In a stream, the last event that has one counts."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):  # An answer may only look like JSON.
            value = re.findall("^data:(.*_tokens.*)", value, re.MULTILINE) or parsed(value)
    if isinstance(value, dict):
        return take(value, *_LENGTHS) or answer_length([*map(value.get, reversed(_ANSWERED))])
    found = map(answer_length, reversed(value)) if isinstance(value, list) else ()
    return next(filter(None, found), None)
