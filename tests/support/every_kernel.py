"""Launches every kernel on every path at its true widths, and prints their names."""

from functools import partial

import torch
import triton

from glmpatch_kernels.all_heads import cases as heads_cases
from glmpatch_kernels.all_heads import op as all_heads
from glmpatch_kernels.all_heads.config import AllHeadsConfig
from glmpatch_kernels.exchange import cases as exchange_cases
from glmpatch_kernels.exchange import op as exchange
from glmpatch_kernels.exchange.config import AllReduceConfig, RowsConfig
from glmpatch_kernels.fused_q import cases as query_cases
from glmpatch_kernels.fused_q import op as fused_q
from glmpatch_kernels.fused_q.config import FusedQConfig
from glmpatch_kernels.indexer import cases as index_cases
from glmpatch_kernels.indexer import op as indexer
from glmpatch_kernels.indexer.config import IndexerConfig
from glmpatch_kernels.nvfp4_moe import cases as moe_cases
from glmpatch_kernels.nvfp4_moe import op as moe
from glmpatch_kernels.nvfp4_moe.config import MoeConfig
from glmpatch_kernels.projection import op as projection
from glmpatch_kernels.projection.config import GemmConfig
from glmpatch_kernels.prompt_attention import cases as prompt_cases
from glmpatch_kernels.prompt_attention.config import PromptConfig
from glmpatch_kernels.sparse_mla import cases as mla_cases
from glmpatch_kernels.sparse_mla import op as mla
from glmpatch_kernels.sparse_mla.config import SparseMlaConfig
from glmpatch_kernels.sparse_mla.layout import PLAIN_ROW, SCALED_ROW
from support.devices import is_hopper
from support.projection_steps import step

HIDDEN, K = 6144, 2048


def rows(tokens, width=HIDDEN):
    return torch.randn(tokens, width, device="cuda").bfloat16()


def run_indexer():
    few_blocks = IndexerConfig(blocks=50, single_blocks=50, select_blocks=10)
    for packed_scales in (False, True):
        lengths = [9 * K, 0, 0, 0, 0, 70, K + 1, 4 * K, 9 * K + 3]
        many = index_cases.random_keys(lengths, packed_scales, "cuda")
        for keys in index_cases.decode_forms(many):
            query, head_weights = index_cases.random_query(len(keys.lengths), "cuda")
            out = keys.lengths.new_empty(len(query), K)
            for config in (IndexerConfig(), few_blocks):
                indexer.select(query, head_weights, keys, out, config)
                # Ties overflow the shortlists.
                indexer.select(query, head_weights * 0, keys, out, config)


def run_attention():
    for row, dtype in ((SCALED_ROW, torch.bfloat16), (PLAIN_ROW, torch.float8_e4m3fn)):
        keys, query = mla_cases.random_keys(2, 1500, K, row, "cuda"), mla_cases.random_query
        for config in (SparseMlaConfig(tiles=1, stages=1), SparseMlaConfig(tiles=3, stages=2)):
            arguments = (*query(2, dtype, "cuda"), keys, mla_cases.random_w_uv("cuda"), 1 / 16)
            mla.attend(*arguments, rows(2, 2048), config)
            mla.attend(*arguments, rows(2, 2048), config, keys_are_early=True)
    if is_hopper():
        keys = mla_cases.random_keys(2, 1500, K, SCALED_ROW, "cuda")
        for config in (AllHeadsConfig(tiles=5), AllHeadsConfig(tiles=32)):
            all_heads.attend(*heads_cases.random_query(2, "cuda"), keys, 1 / 16, config)


def run_prompts():
    step = prompt_cases.random_step([(K + 9, 2), (0, 70), (70, 5)], 80, K, SCALED_ROW, "cuda")
    step.run(PromptConfig(tiles=16))
    keys = index_cases.ragged_keys([[5], [K + 1, K + 2], [9 * K, 9 * K + 1]], False, "cuda")
    out = keys.lengths.new_empty(5, K)
    indexer.select(*index_cases.random_query(5, "cuda"), keys, out, PromptConfig().indexer)


def run_projections():
    for given in query_cases.every_kind(3, "cuda"):
        fused_q.rotate(given, FusedQConfig())
        fused_q.join(given.latent, given.rope)
    for case in ((1, SCALED_ROW, False), (3, SCALED_ROW, True), (17, PLAIN_ROW, True)):
        selection = torch.empty(case[0], K, dtype=torch.int32, device="cuda")
        projection.prepare_attention(*step(*case), selection, GemmConfig())
    for config in (GemmConfig(), GemmConfig(depth=3, blocks=3)):
        projection.linear(rows(3, 2048), rows(112, 2048), config)


def run_exchanges():
    x, mailbox = rows(3), exchange_cases.mirror(8, 4, 2 * HIDDEN, "cuda")
    # In phases, since the sanitizer may not run all of a grid's blocks at once.
    for phase in (exchange.Phases.SEND, exchange.Phases.RECEIVE):
        exchange.all_reduce_norm(x, x, x[0], 1e-5, mailbox, AllReduceConfig(), phase)
    weights = moe_cases.random_weights(32, HIDDEN, "cuda")
    for push in (
        partial(projection.linear, rows(3, 2048), rows(HIDDEN, 2048), GemmConfig(blocks=132)),
        partial(moe.moe_block, x[:1], weights, MoeConfig(up_stages=3, down_cute=True)),
    ):
        exchange.all_reduce_norm(
            push(outbox=mailbox.outbox), None, x[0], 1e-5, mailbox, AllReduceConfig()
        )
    for phase in (exchange.Phases.SEND, exchange.Phases.RECEIVE):
        exchange.gather(rows(9), 2, mailbox, RowsConfig(), phase)


def run_moe():
    weights = moe_cases.random_weights(256, HIDDEN, "cuda")
    for tokens, config in (
        (1, MoeConfig(lone_token=True, prefetch_down=True, down_tiles=3)),
        (2, MoeConfig()),
        (3, MoeConfig(up_stages=3, down_cute=True, down_warps=12)),  # CuTe DSL
        (2, MoeConfig(up_stages=3, down_cute=True)),  # where a warp takes a second item
        (9, MoeConfig(down_sets=3)),
        (1, MoeConfig(32)),
        (40, MoeConfig(64, wgmma=is_hopper(), router_tokens=64)),
        (33, MoeConfig()),  # routed in three launches
    ):
        x = rows(1).repeat(tokens, 1) if tokens > 2 else rows(tokens)
        moe.moe_block(x, weights, config, torch.arange(tokens, device="cuda") == 5)


if __name__ == "__main__":
    names = set()
    triton.knobs.runtime.launch_enter_hook.add(lambda launch: names.add(launch.get()["name"]))
    torch.manual_seed(0)
    for run in (run_indexer, run_attention, run_prompts, run_projections, run_exchanges, run_moe):
        run()
        torch.cuda.synchronize()
        print("ran", run.__name__, flush=True)
    print("launched:", *sorted(names))
