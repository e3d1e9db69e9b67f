"""The split indexer, against the faster of stock's and ours unsplit."""

from functools import partial
from typing import Any

import torch

from glmpatch.host.gpus import NODE_GPUS
from glmpatch.ops.choices import Choices
from glmpatch.ops.indexer.adapter import key_caches
from glmpatch.ops.indexer.trial import IndexerTrial
from glmpatch.ops.split_indexer import adapter
from glmpatch.ops.testbed import ranks
from glmpatch.ops.testbed.compiling import Compiler, Rehearsal, together
from glmpatch.ops.testbed.engine import Layers
from glmpatch.plan import Config, Shape
from glmpatch_kernels.exchange.cases import rehearse_rows
from glmpatch_kernels.exchange.config import RowsConfig
from glmpatch_kernels.indexer import reference
from glmpatch_kernels.indexer.config import IndexerConfig

# Fewer are one or two requests, which leave little to share out.
_MIN_TOKENS = 9
_CANDIDATES = 3


class SplitIndexerTrial(IndexerTrial):
    op, slot = "split_indexer", adapter.STATE

    def __init__(self, layers: Layers, compiler: Compiler) -> None:
        super().__init__(layers, compiler)
        rooms = adapter.rooms(layers.ranks, layers.shape.index_topk)
        self._mailboxes = ranks.mailboxes(layers, self.op, rooms)
        self._unsplit = IndexerTrial(layers, compiler)

    @staticmethod
    def candidates(tokens: int) -> list[Config]:
        return IndexerTrial.candidates(tokens)[:_CANDIDATES] if tokens >= _MIN_TOKENS else []

    @staticmethod
    def rehearsal(shape: Shape, cache_format: str, tokens: int, config: Config) -> Rehearsal:
        rooms = adapter.rooms(NODE_GPUS, shape.index_topk)
        return together(
            IndexerTrial.rehearsal(shape, cache_format, tokens, config),
            *(partial(rehearse_rows, RowsConfig(), NODE_GPUS, *room) for room in rooms),
        )

    def error(self, tokens: int, config: Config | None) -> float:
        (mailbox,), out = self._mailboxes, self._layer.topk_indices_buffer[:tokens]
        metadata = self._metadata(tokens, self.contexts[0])
        caches = [self._pool[turn:] for turn in range(ranks.INPUTS)]
        of_every_owner = range(0, tokens, max(1, tokens // mailbox.ranks))

        def run(cache: torch.Tensor) -> torch.Tensor:
            out.fill_(-1)
            self._run(cache, metadata, tokens)
            return out

        def error(index: int, found: torch.Tensor) -> float:
            keys = self._keys(caches[index], metadata)
            return reference.error(*self._query, keys, found, of_every_owner)

        with self.serving(config):
            rounds = [partial(run, cache) for cache in caches]
            return ranks.steady_error(rounds, mailbox, error, replicated=True)

    def time_us(self, tokens: int, config: Config | None) -> float:
        if config is not None:
            return super().time_us(tokens, config)
        rivals = (None, *self._unsplit.candidates(tokens)[:_CANDIDATES])
        return min(self._unsplit.time_us(tokens, rival) for rival in rivals)

    def states(self, choices: Choices[IndexerConfig]) -> dict[Any, Any]:
        return ranks.exchange_states(key_caches(self._layers.attention), choices, self._mailboxes)
