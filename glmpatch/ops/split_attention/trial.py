"""Attention split by token, from the absorbed query to the heads' values."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from glmpatch.host.gpus import NODE_GPUS
from glmpatch.ops.choices import Choices
from glmpatch.ops.sparse_mla.adapter import kernel_arguments
from glmpatch.ops.sparse_mla.trial import Batch, SparseMlaTrial
from glmpatch.ops.split_attention import adapter
from glmpatch.ops.testbed import ranks
from glmpatch.ops.testbed.compiling import Compiler, Rehearsal, arch, together
from glmpatch.ops.testbed.engine import Layers
from glmpatch.plan import Config, Shape
from glmpatch_kernels.checking import worst_row_error
from glmpatch_kernels.exchange.cases import rehearse_rows
from glmpatch_kernels.exchange.config import RowsConfig
from glmpatch_kernels.sparse_mla import reference

# Fewer leave each rank one or two tokens, whose keys take less time than two exchanges.
_MIN_TOKENS = 17


class SplitAttentionTrial(SparseMlaTrial):
    op, config_type, slot = "split_attention", RowsConfig, adapter.STATE

    def __init__(self, layers: Layers, compiler: Compiler) -> None:
        super().__init__(layers, compiler)
        if not layers.modelled_latency_ns:
            adapter.require_all_heads(self._group[0])
        rooms = adapter.rooms(layers.ranks, self._group[0]._fp8_query)
        self._mailboxes = ranks.mailboxes(layers, self.op, rooms)

    @staticmethod
    def candidates(tokens: int) -> list[Config]:
        fits = _MIN_TOKENS <= tokens <= adapter.MAX_TOKENS
        return [asdict(RowsConfig(warps)) for warps in (4, 8) if fits]

    @staticmethod
    def rehearsal(shape: Shape, cache_format: str, tokens: int, config: Config) -> Rehearsal:
        rooms = adapter.rooms(NODE_GPUS, cache_format == "fp8" and arch() >= 100)
        return together(
            *(partial(rehearse_rows, RowsConfig(**config), NODE_GPUS, *room) for room in rooms)
        )

    def error(self, tokens: int, config: Config | None) -> float:
        """Beyond stock's own: both sides run its kernel, which on sm_100 multiplies in FP8."""
        (batch, metadata), layer, mailbox = (
            self._activate(tokens),
            self._group[0],
            self._mailboxes[0],
        )
        turns = range(mailbox.rank, mailbox.rank + ranks.INPUTS)
        batches = [_with_other_queries(batch, turn) for turn in turns]

        def run(turned: Batch) -> torch.Tensor:
            self._run(0, turned, metadata)
            return turned.out

        def error(index: int, found: torch.Tensor) -> float:
            queries = batches[index].ql_nope, batches[index].mqa_q
            own = layer, metadata[layer.layer_name], self._cache(0, batch)
            expected = reference.attend(*kernel_arguments(*own, *queries))
            beyond = worst_row_error(found, expected) - worst_row_error(of_stock[index], expected)
            return max(beyond, 0.0)  # NaN stays

        of_stock = [run(each).clone() for each in batches]
        batch.out.fill_(torch.nan)
        with self.serving(config):
            rounds = [partial(run, each) for each in batches]
            return ranks.steady_error(rounds, mailbox, error, replicated=False)

    def states(self, choices: Choices[Any]) -> dict[Any, Any]:
        return ranks.exchange_states(self._layers.attention, choices, self._mailboxes)


def _with_other_queries(batch: Batch, turn: int) -> Batch:
    """Ranks draw the same numbers, so one that got another's heads would not notice."""
    rows = torch.arange(len(batch.out), device=batch.out.device).roll(turn)
    return replace(batch, ql_nope=batch.ql_nope[rows], mqa_q=batch.mqa_q[rows])
