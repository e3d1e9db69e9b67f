"""Long contexts: as token ids, as an agent's chat with a tool, and how they get into the cache."""

import random
import string
from collections.abc import Sequence

from bench.servers import call_worker
from glmpatch.evaluation.benchmark.streams import Request, send
from glmpatch.evaluation.client import Client

CONTEXT = 131_072
_SHARED = 98_304
_TOKENS_A_WORD = 2  # of four letters, in the synthetic tokenizer
_PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
_TOOLS = [{"type": "function", "function": {"name": "read_file", "parameters": _PARAMETERS}}]


def text(seed: str, tokens: int) -> str:
    letters = "".join(
        random.Random(seed).choices(string.ascii_lowercase, k=4 * (tokens // _TOKENS_A_WORD))
    )
    return "".join(f" {letters[at : at + 4]}" for at in range(0, len(letters), 4))


def conversation(agent: int) -> Request:
    """Of about CONTEXT tokens. All agents share the first three quarters."""
    messages = [
        {"role": "system", "content": text("system", _SHARED)},
        {"role": "user", "content": text(f"agent {agent}", CONTEXT - _SHARED)},
    ]
    return Request("", 1, messages=messages, tools=_TOOLS)


def cache(client: Client, requests: Sequence[Request]) -> None:
    """Puts the prompts into the prefix cache without computing them."""
    call_worker(client, "skip_prompts", True)
    try:
        send(client, requests, users=2)
    finally:
        call_worker(client, "skip_prompts", False)
