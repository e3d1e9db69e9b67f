"""Shares out a decode step's requests among the ranks' indexers.

Afterwards every rank has every token's positions, as attention and later drafts expect.
"""

from dataclasses import replace
from typing import Any

from vllm.distributed import get_tp_group

from glmpatch.ops.adoption import Slot
from glmpatch.ops.attention_layers import attention_layers
from glmpatch.ops.choices import Choices
from glmpatch.ops.collectives.installing import Exchange, Proposal, check_rows, installing_together
from glmpatch.ops.collectives.peers import Room
from glmpatch.ops.indexer import adapter as indexer
from glmpatch.patching import receipts
from glmpatch_kernels.exchange import op
from glmpatch_kernels.exchange.config import RowsConfig
from glmpatch_kernels.indexer.config import IndexerConfig

_NAME = "split_indexer"
STATE = Slot[Exchange[IndexerConfig]](_NAME)
# A share is whole requests, so it may be a request's tokens over its even part.
_SPARE_ROWS = 8


def rooms(ranks: int, selected: int) -> tuple[Room, ...]:
    return (Room(indexer.MAX_TOKENS // ranks + _SPARE_ROWS, 4 * selected),)


def _propose(model: Any) -> Proposal[IndexerConfig]:
    layers = attention_layers(model)
    indexer.check_support(layers[0].indexer)
    choices = Choices.planned(_NAME, IndexerConfig, max_tokens=indexer.MAX_TOKENS)
    indexer.check(layers[0], choices)
    return Proposal(
        choices,
        indexer.key_caches(layers),
        rooms(get_tp_group().world_size, layers[0].indexer.topk_tokens),
        lambda exchange: check_rows(exchange.mailboxes, [RowsConfig()]),
    )


install_layers = installing_together(_NAME, STATE, _propose)


def _serve(exchange: Exchange[IndexerConfig], call: indexer.Call) -> bool:
    (mailbox,), keys, tokens = exchange.mailboxes, call.keys, len(call.out)
    if not (config := exchange.choices[tokens]):
        return False
    # By a request's row in the padded batch, so that a graph holds for any requests.
    requests = len(keys.page_table)
    own_requests = -(-requests // mailbox.ranks)
    if (share := own_requests * (tokens // requests)) > mailbox.rows:
        return False
    receipts.launched(_NAME, "gather")
    own = op.owned(tokens, share, mailbox.rank)
    if own.start < own.stop:
        table = keys.page_table[op.owned(requests, own_requests, mailbox.rank)]
        keys = replace(keys, page_table=table, lengths=keys.lengths[own])
        query, weights, out = call.query[own], call.weights[own], call.out[own]
        replace(call, query=query, weights=weights, keys=keys, out=out).run(config)
    op.gather(call.out, share, mailbox, RowsConfig())
    return True


run_indexer = indexer.selecting(STATE, _serve)
