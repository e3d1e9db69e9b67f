"""The token ids of the pieces of recent prompts."""

import sys
import threading
from array import array
from collections.abc import Hashable
from typing import Any, NamedTuple

from cachetools import LRUCache

from glmpatch.patches.token_cache.splitting import Splitter

MAX_BYTES = 128 * 2**20
_ENTRY_BYTES = 512  # its two tuples, and its places in the cache's tables

Salts = tuple[str | None, ...]


class _Entry(NamedTuple):
    ids: "array[int]"
    size: int


class TokenCache:
    """Encodes as `tokenizer` does without special tokens. It is as thread-safe as `tokenizer`.

    The key is a piece's whole text, so no two pieces can collide. Raises `InexactSplitError`.
    """

    def __init__(self, tokenizer: Any, max_bytes: int = MAX_BYTES) -> None:
        self._tokenizer, self._splitter = tokenizer, Splitter(tokenizer)
        self._entries: LRUCache[Hashable, _Entry] = LRUCache(max_bytes, lambda entry: entry.size)
        self._lock = threading.Lock()
        self.counts = {"reused_tokens": 0, "new_tokens": 0, "bytes": 0}

    def encode(self, text: str, salts: Salts) -> list[int]:
        """Only calls with equal `salts` share anything."""
        pieces = list(self._splitter.pieces(text))
        with self._lock:
            found = {p: entry.ids for p in pieces if (entry := self._entries.get((salts, p)))}
        new = self._tokenize([piece for piece in dict.fromkeys(pieces) if piece not in found])
        found |= new
        ids = array("I")
        for piece in pieces:
            ids += found[piece]
        self._keep(new, salts, len(ids))
        return ids.tolist()

    def _tokenize(self, pieces: list[str]) -> dict[str, "array[int]"]:
        if not pieces:
            return {}
        encoded = self._tokenizer(
            pieces,
            add_special_tokens=False,
            truncation=False,
            return_attention_mask=False,
            return_token_type_ids=False,
            verbose=False,
        )
        return {p: array("I", ids) for p, ids in zip(pieces, encoded["input_ids"], strict=True)}

    def _keep(self, new: dict[str, "array[int]"], salts: Salts, total: int) -> None:
        overhead = _ENTRY_BYTES + sum(map(sys.getsizeof, salts))
        new_tokens = sum(map(len, new.values()))
        with self._lock:
            for piece, ids in new.items():
                size = overhead + sys.getsizeof(piece) + sys.getsizeof(ids)
                if size <= self._entries.maxsize:
                    self._entries[salts, piece] = _Entry(ids, size)
            self.counts["new_tokens"] += new_tokens
            self.counts["reused_tokens"] += total - new_tokens
            self.counts["bytes"] = int(self._entries.currsize)
