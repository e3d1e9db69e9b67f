"""Seeded prose and code of any length, and the means to cut text to a number of tokens."""

import random
from collections.abc import Callable
from typing import cast

from glmpatch.evaluation.client import Client, ServerError

Tokens = list[int] | list[str]
"""Token ids; or, where a server has no tokenizer to offer, slices of about a token each."""

_WHO = (
    "the harbour pilot",
    "a retired surveyor",
    "the night baker",
    "her older brother",
    "the museum's archivist",
    "a visiting geologist",
    "the orchard keeper",
    "our neighbour",
    "the ferry's engineer",
    "a young clerk",
)
_DID = (
    "repaired",
    "measured",
    "sketched",
    "borrowed",
    "catalogued",
    "hid",
    "sold",
    "inspected",
    "described",
    "lost",
)
_WHAT = (
    "a brass telescope",
    "the flooded cellar",
    "three crates of pears",
    "an unsigned letter",
    "the tide tables",
    "a cracked bell",
    "the northern fence",
    "last winter's accounts",
    "a map of the marsh",
    "the spare key",
)
_WHY = (
    "because the road was closed",
    "although nobody had asked",
    "before the frost came",
    "while the council argued",
    "so that the work could go on",
    "after the last train had left",
    "since the price had doubled",
    "until the lamp went out",
)
_NAMES = (
    "rows",
    "total",
    "limit",
    "queue",
    "offset",
    "weights",
    "buffer",
    "score",
    "depth",
    "window",
)
_VERBS = ("merge", "count", "split", "clamp", "load", "rank", "trim", "scan")
_SAMPLE_CHARACTERS = 2000


def sentence(rng: random.Random) -> str:
    clause = f"{rng.choice(_WHO)} {rng.choice(_DID)} {rng.choice(_WHAT)}"
    opening = rng.choice([f"In {rng.randrange(1850, 2020)}", f"On day {rng.randrange(2, 300)}"])
    return f"{opening}, {clause} {rng.choice(_WHY)}." + rng.choice([" ", " ", " ", "\n\n"])


def function(rng: random.Random) -> str:
    items, result, bound = rng.sample(_NAMES, 3)
    return (
        f"def {rng.choice(_VERBS)}_{items}({items}, {bound}={rng.randrange(2, 512)}):\n"
        f"    {result} = {rng.randrange(10)}\n"
        f"    for item in {items}:\n"
        f"        if item {rng.choice(['<', '>=', '!='])} {bound}:\n"
        f"            {result} {rng.choice('+-*^')}= item\n"
        f"    return {result}\n\n\n"
    )


def write(part: Callable[[random.Random], str], rng: random.Random, characters: int) -> str:
    """Join sentences or functions until there are at least `characters`."""
    text = ""
    while len(text) < characters:
        text += part(rng)
    return text


def join(tokens: Tokens) -> list[int] | str:
    """Return `tokens` as the `prompt` of a request."""
    is_text = not tokens or isinstance(tokens[0], str)
    return "".join(map(str, tokens)) if is_text else cast(list[int], tokens)


def tokenize(client: Client, text: str) -> Tokens:
    """Split `text` with the server's tokenizer, or evenly by its token count if it has none."""
    try:
        ids = client.json("/tokenize", {"prompt": text, "add_special_tokens": False}).get("tokens")
    except ServerError as error:
        if error.status not in (400, 404, 405, 422, 501):
            raise
        ids = None
    if isinstance(ids, list) and ids and all(isinstance(token, int) for token in ids):
        return ids
    sample = text[: min(_SAMPLE_CHARACTERS, (client.context or _SAMPLE_CHARACTERS) // 4)]
    usage = client.json("/v1/completions", {"prompt": sample, "max_tokens": 1}).get("usage") or {}
    step = max(1.0, len(sample) / (usage.get("prompt_tokens") or len(sample)))
    count = max(1, round(len(text) / step))
    return [text[len(text) * i // count : len(text) * (i + 1) // count] for i in range(count)]


def characters_per_token(client: Client, part: Callable[[random.Random], str]) -> float:
    sample = write(part, random.Random(0), _SAMPLE_CHARACTERS)
    return len(sample) / len(tokenize(client, sample))
