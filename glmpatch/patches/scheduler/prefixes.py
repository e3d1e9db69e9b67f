"""What the prefix cache holds of a prompt, and what two prompts have in common.

A block's hash covers all tokens before it, and a prompt's last blocks are evicted first. So each
answer is a bisection: a million tokens take 14 probes, and can be asked about in every step.
"""

import bisect
import itertools
from collections.abc import Callable, Hashable

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request


class Prefixes:
    """Lengths are in tokens, and are whole blocks."""

    def __init__(self, cache: KVCacheManager) -> None:
        self._cache = cache
        self._block: int = cache.block_pool.hash_block_size

    def cached(self, request: Request, in_use: bool = False) -> int:
        """With `in_use`, only what running requests hold, and so takes no more room."""
        find, groups = self._cache.block_pool.get_cached_block, self._cache.prefix_probe_group_ids

        def is_missing(index: int) -> bool:
            blocks = find(request.block_hashes[index], groups)
            return not blocks or (in_use and not blocks[0].ref_cnt)

        return self._length(request, is_missing)

    def shared(self, request: Request, other: Request) -> int:
        """How much of `request` will be cached once `other` is."""
        ours, theirs = request.block_hashes, other.block_hashes
        return self._length(request, lambda i: i >= len(theirs) or ours[i] != theirs[i])

    def refresh(self, request: Request) -> None:
        """Makes what is left of its blocks the last to be evicted, as if it had just ended."""
        pool, groups = self._cache.block_pool, self._cache.prefix_probe_group_ids
        found = (pool.get_cached_block(each, groups) for each in request.block_hashes)
        blocks = [block for same in itertools.takewhile(bool, found) for block in same]
        pool.touch(blocks)
        pool.free_blocks(reversed(blocks))

    def next_block(self, request: Request, done: int) -> Hashable:
        """Equal for two requests that would compute the same block after `done` tokens."""
        index = done // self._block
        return request.block_hashes[index] if index < len(request.block_hashes) else request

    def _length(self, request: Request, has_ended: Callable[[int], bool]) -> int:
        if not self._cache.enable_caching:
            return 0
        # The last token is always computed, and so are those whose log-probabilities are wanted.
        limit = request.prefix_cache_hit_limit
        tokens = request.num_tokens - 1 if limit is None else min(limit, request.num_tokens - 1)
        blocks = range(min(tokens // self._block, len(request.block_hashes)))
        return self._block * bisect.bisect_left(blocks, True, key=has_ended)
