"""A small OpenAI-compatible server on loopback, with a made-up model whose faults can be dialled.

A token is a byte. Logits depend on the last two tokens and the position, so a changed token
changes all that follows, as in a real model.
"""

import itertools
import json
import math
import random
import threading
import time
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, lru_cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

WORDS = range(97, 109)
_METRICS = """\
# TYPE vllm:spec_decode_num_drafts_total counter
vllm:spec_decode_num_drafts_total{{engine="0"}} {}
# TYPE vllm:spec_decode_num_accepted_tokens_total counter
vllm:spec_decode_num_accepted_tokens_total{{engine="0"}} {}
"""


@dataclass
class Behaviour:
    # The size of the error in the logits, given (context length, is decode, batch size).
    error: Callable[[int, bool, int], float] = lambda context, decode, batch: 0.0
    seed: int = 0
    spread: float = 2.0  # Of the logits.
    imposed: dict = field(default_factory=dict)  # Settings that override each request's.
    template: str = "<{role}>{content}"
    thinks_in: str = "reasoning"  # The field of a chat that is cut short while it thinks.
    context: int = 2600
    root: str = "somewhere/else"
    api_key: str | None = None
    moved_to: str | None = None  # Every request is redirected to that server.
    # Without extensions: no /tokenize, /health or /metrics, and vLLM's own fields are refused.
    extensions: bool = True
    understands: bool = True
    token_delay_s: float = 0.0
    stream_status: int = 200
    started: float | None = 1.0  # What /metrics gives as the process's start.
    finish_reason: str | None = "stop"  # Of a streamed chat.
    stream_cut: int | None = None  # Streams break off after this many events.
    drafts: int = 0  # Two for each stream, of which /metrics says that three tokens were accepted.
    # How often the draft at each position is accepted in a completion. None: MTP is off.
    acceptance: tuple[float, ...] | None = None
    rows_of_drafts: int = 0
    arguments: tuple[str, ...] = ('{"city": "Lis', 'bon"}')  # Of a streamed tool call.
    structured: str = '{"stops": ["a", "b", "c", "d"], "by": "ferry"}'
    # Rewrites each completion with log-probabilities before it is sent.
    tamper: Callable[[dict], None] = lambda choice: None
    reply: Callable[[dict], dict] | None = None  # Makes a chat's message from the request's body.
    requests: list = field(default_factory=list)
    url: str = ""


@cache
def _normal(*key):
    rng = random.Random(hash(key))
    return [rng.gauss(0, 1) for _ in WORDS]


def _logprobs(behaviour, tokens, context, decode, batch):
    """Of every word, the likeliest first."""
    key = (tokens[context - 1], tokens[max(0, context - 2)], context % 7)
    size = behaviour.error(context, decode, batch)
    return _ranked(key, behaviour.spread, size, (behaviour.seed, (context * 31 + key[0]) % 997))


@lru_cache(maxsize=50_000)
def _ranked(key, spread, size, noise_key):
    noise = _normal(*noise_key)
    logits = [spread * z + size * e for z, e in zip(_normal(*key), noise, strict=True)]
    total = math.log(sum(map(math.exp, logits)))
    ranked = sorted(zip(WORDS, logits, strict=True), key=lambda pair: -pair[1])
    return {token: logit - total for token, logit in ranked}


def _draw(logprobs, body, rng):
    if not (temperature := body.get("temperature", 1)):
        return next(iter(logprobs))
    weights = list(itertools.accumulate(math.exp(each / temperature) for each in logprobs.values()))
    kept = 1 + sum(each < body.get("top_p", 1) * weights[-1] for each in weights)
    return rng.choices(list(logprobs)[:kept], cum_weights=weights[:kept])[0]


def _complete(behaviour, body, prompt, batch):
    tokens, rng = list(prompt), random.Random(f"{behaviour.seed} {list(prompt[:200])}")
    start = 1 if body.get("echo") else len(prompt)
    tops = []
    for context in range(start, len(prompt) + body["max_tokens"]):
        every = _logprobs(behaviour, tokens, context, context > len(prompt), batch)
        if context >= len(prompt):
            tokens.append(_draw(every, body | behaviour.imposed, rng))
        own = {tokens[context]: every.get(tokens[context], -30.0)}
        tops.append(own | dict(itertools.islice(every.items(), 5)))
    spell = "token_id:{}".format if body.get("return_tokens_as_token_ids") else chr
    first = [None] if body.get("echo") else []
    scored = list(zip(tokens[start:], tops, strict=True))
    logprobs = {
        "tokens": [spell(token) for token in tokens[start - len(first) :]],
        "token_logprobs": first + [top[token] for token, top in scored],
        "top_logprobs": first + [{spell(t): value for t, value in top.items()} for top in tops],
    }
    choice = {"text": bytes(tokens[len(prompt) :]).decode()}
    if body.get("return_token_ids"):
        choice |= {"prompt_token_ids": list(prompt), "token_ids": tokens[len(prompt) :]}
    return choice | {"logprobs": None if body.get("logprobs") is None else logprobs}


def _rendered(behaviour, body):
    turns = (behaviour.template.format_map(each) for each in body["messages"])
    return "".join(turns).encode()


def _chat_ids(behaviour, body):
    if not body.get("return_token_ids"):
        return {}
    choice = _complete(behaviour, body, _rendered(behaviour, body), 1)
    return {name: choice[name] for name in ("prompt_token_ids", "token_ids")}


def _finish_reason(message):
    return "tool_calls" if "tool_calls" in message else "stop" if message["content"] else "length"


def _draft_metrics(behaviour):
    lines, rows = [], behaviour.rows_of_drafts
    for kind in ("verified", "accepted"):
        name = f"vllm:spec_decode_num_{kind}_tokens_per_pos_total"
        lines.append(f"# TYPE {name} counter")
        for position, rate in enumerate(behaviour.acceptance or ()):
            count = round(rows * rate) if kind == "accepted" else rows
            lines.append(f'{name}{{engine="0",position="{position}"}} {count}')
    return "\n".join(lines) + "\n"


def _reply(behaviour, body):
    if behaviour.reply:
        return behaviour.reply(body)
    question = str(body["messages"][-1]["content"])
    if ids := _chat_ids(behaviour, body):
        name = "content" if "chat_template_kwargs" in body else behaviour.thinks_in
        return {"content": None, name: bytes(ids["token_ids"]).decode()}
    if "structured_outputs" in body or ("response_format" in body and behaviour.understands):
        return {"content": behaviour.structured}
    if not behaviour.understands:
        return {"content": "!!!!"}
    if body["messages"][-1]["role"] == "tool":
        return {"content": f"It says {question}"}
    if body.get("tools"):
        call = {"name": body["tools"][0]["function"]["name"], "arguments": '{"city": "Lisbon"}'}
        return {
            "content": None,
            "tool_calls": [{"index": 0, "id": "c", "type": "function", "function": call}],
        }
    needle = question.partition("safe is ")[2][:6]
    return {"content": needle or ("Paris" if "France" in question else "42")}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _send(self, status, content):
        self.send_response(status)
        self.end_headers()
        self.wfile.write((content if isinstance(content, str) else json.dumps(content)).encode())

    def _stream(self, events):
        behaviour = self.server.behaviour
        behaviour.drafts += 2
        self._send(behaviour.stream_status, "")
        for event in itertools.islice(events, behaviour.stream_cut):
            time.sleep(behaviour.token_delay_s)
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
        self.wfile.write(b"data: [DONE]\n\n")

    def do_POST(self):
        behaviour = self.server.behaviour
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        behaviour.requests.append((self.path, body))
        if behaviour.moved_to:
            self.send_response(307)
            self.send_header("Location", behaviour.moved_to + self.path)
            self.end_headers()
        elif behaviour.api_key and self.headers["Authorization"] != f"Bearer {behaviour.api_key}":
            self._send(401, {"error": f"Unauthorized: {self.headers['Authorization']}"})
        elif self.path == "/v1/models":
            card = {"id": "glm", "root": behaviour.root, "max_model_len": behaviour.context}
            self._send(200, {"data": [card]})
        elif self.path == "/v1/completions":
            self._completions(behaviour, body)
        elif self.path == "/v1/chat/completions" and body.get("stream"):
            count = body["max_tokens"] if body.get("ignore_eos") else 2
            message, ids = _reply(behaviour, body), _chat_ids(behaviour, body)
            deltas = [{"delta": message, **ids}]
            deltas += [{"delta": {"content": "a"}}] * (0 if ids else count - 2)
            ending = "length" if _finish_reason(message) == "length" else behaviour.finish_reason
            deltas += [{"delta": {}, "finish_reason": ending}]
            if (calls := deltas[0]["delta"].get("tool_calls")) and not body.get("ignore_eos"):
                calls[0]["function"]["arguments"] = ""
                pieces = [{"index": 0, "function": {"arguments": a}} for a in behaviour.arguments]
                deltas[1:] = [{"delta": {"tool_calls": [piece]}} for piece in pieces]
                deltas += [{"delta": {}, "finish_reason": "tool_calls"}]
            usage = {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": count}}
            self._stream([*({"choices": [delta]} for delta in deltas), usage])
        elif self.path == "/v1/chat/completions":
            message = _reply(behaviour, body)
            choice = {"message": message, "finish_reason": _finish_reason(message)}
            self._send(200, {"choices": [choice | _chat_ids(behaviour, body)]})
        elif behaviour.extensions and self.path == "/health":
            self._send(200, "")
        elif behaviour.extensions and self.path == "/metrics":
            start = f"process_start_time_seconds {behaviour.started}\n" if behaviour.started else ""
            totals = _METRICS.format(behaviour.drafts, behaviour.drafts * 1.5)
            self._send(200, start + totals + _draft_metrics(behaviour))
        elif behaviour.extensions and self.path == "/tokenize":
            text = body["prompt"].encode() if "prompt" in body else _rendered(behaviour, body)
            self._send(200, {"tokens": list(text)})
        elif behaviour.extensions and self.path == "/detokenize":
            self._send(200, {"prompt": bytes(body["tokens"]).decode()})
        else:
            self._send(404, {"error": "Not found"})

    do_GET = do_POST

    def _completions(self, behaviour, body):
        prompts = body["prompt"]
        if isinstance(prompts, str) or isinstance(prompts[0], int):
            prompts = [prompts]
        prompts = [prompt.encode() if isinstance(prompt, str) else prompt for prompt in prompts]
        if not behaviour.extensions and "cache_salt" in body:
            return self._send(400, {"error": "unknown field"})
        if max(map(len, prompts)) + body["max_tokens"] > behaviour.context:
            return self._send(400, {"error": "the prompt is too long"})
        choices = [
            {"index": index, **_complete(behaviour, body, prompt, len(prompts))}
            for index, prompt in enumerate(prompts)
        ]
        behaviour.rows_of_drafts += len(prompts) * (body["max_tokens"] // 3)
        usage = {"prompt_tokens": sum(map(len, prompts)), "completion_tokens": body["max_tokens"]}
        if body.get("stream"):
            pieces = [{"choices": [{"text": letter}]} for letter in choices[0]["text"]]
            pieces[0]["choices"][0] = choices[0] | pieces[0]["choices"][0]
            return self._stream([*pieces, {"choices": [], "usage": usage}])
        for choice in choices if body.get("logprobs") is not None else ():
            behaviour.tamper(choice)
        return self._send(200, {"choices": choices, "usage": usage})


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def serving(port=0, **options):
    """Yield the `Behaviour`, with its `url` set. Changes to it take effect at once."""
    with _Server(("127.0.0.1", port), _Handler) as server:
        server.behaviour = Behaviour(**options, url=f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.behaviour
        finally:
            server.shutdown()
