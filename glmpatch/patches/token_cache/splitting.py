"""Where a text may be cut, so that its pieces' token ids join to exactly those of the whole.

Hugging Face's tokenizers find the added tokens first, and then normalise, split and encode what
lies between two of them on its own. So a cut just before an added token changes nothing, provided
that the token is recognised wherever its characters appear.
"""

import re
from collections.abc import Iterator
from typing import Any

from tokenizers import Tokenizer
from transformers import TokenizersBackend

MIN_PIECE = 1024
"""Characters. Shorter pieces would cost more to keep apart than they save."""
_ENCODING_METHODS = ("__call__", "_encode_plus", "_switch_to_input_mode")


class InexactSplitError(Exception):
    """Cutting could change this tokenizer's ids. The message says why."""


class Splitter:
    def __init__(self, tokenizer: Any) -> None:
        _require_plain(tokenizer)
        if not (separators := _separators(tokenizer.backend_tokenizer)):
            raise InexactSplitError("the tokenizer has no added token that always splits a text")
        self._separator = re.compile("|".join(map(re.escape, separators)))

    def pieces(self, text: str) -> Iterator[str]:
        """They join to `text`. What follows a cut has no bearing on the cuts before it."""
        start = 0
        while found := self._separator.search(text, start + MIN_PIECE):
            yield text[start : found.start()]
            start = found.start()
        yield text[start:]


def _require_plain(tokenizer: Any) -> None:
    if not (
        isinstance(tokenizer, TokenizersBackend)
        and isinstance(backend := tokenizer.backend_tokenizer, Tokenizer)
    ):
        raise InexactSplitError("the tokenizer does not run on Hugging Face's `tokenizers`")
    for kind in type(tokenizer).__mro__:
        # vLLM's own subclasses only lend each call a copy of the tokenizer.
        known = issubclass(TokenizersBackend, kind) or kind.__module__ == "vllm.tokenizers.hf"
        if not known and vars(kind).keys() & _ENCODING_METHODS:
            raise InexactSplitError(f"{kind.__name__} encodes with code of its own")
    if tokenizer.split_special_tokens:
        raise InexactSplitError("the tokenizer reads special tokens as plain text")
    if getattr(backend.model, "dropout", None) or getattr(backend.model, "alpha", None):
        raise InexactSplitError("the tokenizer draws its tokens at random")
    if any(token.single_word for token in backend.get_added_tokens_decoder().values()):
        raise InexactSplitError("an added token depends on the characters around it")


def _separators(backend: Tokenizer) -> list[str]:
    """The added tokens that claim no space to their left, and that no added token can overlap."""
    tokens = backend.get_added_tokens_decoder().values()
    texts = {token.content for token in tokens}
    joined = "\0".join(texts)
    heads = {text[:n] for text in texts for n in range(1, len(text))}
    tails = {text[n:] for text in texts for n in range(1, len(text))}

    def overlaps(text: str) -> bool:
        cuts = range(1, len(text))
        parts = {text[i:j] for i in range(len(text)) for j in range(i + 1, len(text) + 1)}
        return (
            any(text[n:] in heads or text[:n] in tails for n in cuts)
            or joined.count(text) > 1
            or len(parts & texts) > 1
        )

    return [
        token.content
        for token in tokens
        if not (token.lstrip or token.content[0].isspace() or overlaps(token.content))
        # Such a token is looked for in the normalised text, which is not the one that is cut.
        and not (token.normalized and backend.normalizer is not None)
    ]
