"""The draft_rows patch on vLLM's own speculator and draft model."""

from types import SimpleNamespace

import pytest
import torch

from support.vllm_layers import HIDDEN, on_two_ranks, rank

# isort: split
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator

from glmpatch.checkpoint.loader import GeneratedLoader
from glmpatch.patches import draft_rows
from glmpatch_kernels.checking import TOLERANCE, worst_row_error
from glmpatch_kernels.nvfp4_moe import op, reference
from glmpatch_kernels.nvfp4_moe.config import MoeConfig

TOKENS, LAST_ROWS = 7, [2, 5]
SETTINGS = {
    "speculative_config": {"method": "mtp", "num_speculative_tokens": 3},
    "max_num_seqs": 3,
    "max_num_batched_tokens": 12,
    "layout": "mapika",
}


@pytest.fixture
def expert_rows(monkeypatch):
    """The rows of each call of the experts. FP32 stands in for kernels that take seconds here."""
    seen = []

    def fp32_kernel(x, weights, *_):
        seen.append(len(x))
        return reference.moe_block(x, weights).bfloat16()

    monkeypatch.setattr(op, "moe_block", fp32_kernel)
    return seen


def created(r):
    """vLLM's `load_draft_model` imports its compiler's passes, which need the CUDA library."""
    speculator = MTPSpeculator(r.config, torch.device("cpu"))
    config = r.config.speculative_config.draft_model_config
    speculator.model = GeneratedLoader(r.config.load_config).create_model(r.config, config)
    speculator.supports_mm_inputs = False
    return speculator


def loaded(r):
    r.plan("moe", {1: MoeConfig()})
    speculator, config = created(r), r.config.speculative_config.draft_model_config
    GeneratedLoader(r.config.load_config).load_weights(speculator.model, config)
    r.finish_loading(speculator.model)
    # These two need a GPU. In place of attention, each row takes in those before it.
    speculator.model.model.embed_tokens.use_fused_embedding = False
    attention = layer_of(speculator).mtp_block.self_attn
    attention.forward = lambda positions, hidden_states: hidden_states.cumsum(0) / TOKENS
    return speculator


def layer_of(speculator):
    (layer,) = speculator.model.model.layers.values()
    return layer


def apply(wrap, speculator):
    assert wrap(lambda _: speculator.model)(speculator) is speculator.model


def first_draft(speculator, mode=CUDAGraphMode.NONE):
    """Each request's token and hidden state."""
    torch.manual_seed(0)
    buffers, requests = speculator.input_buffers, len(LAST_ROWS)
    buffers.input_ids[:TOKENS] = torch.arange(TOKENS) * 31
    buffers.positions[:TOKENS] = torch.arange(TOKENS) + 1
    speculator.hidden_states[:TOKENS] = torch.randn(TOKENS, HIDDEN)
    speculator.last_token_indices[:requests] = torch.tensor(LAST_ROWS)
    speculator._prefill(requests, TOKENS, None, {}, None, mode)
    return speculator.draft_tokens[:requests, 0].tolist(), speculator.hidden_states[
        :requests
    ].clone()


def test_two_ranks_draft_as_stock_does_with_less_work(tmp_path, expert_rows):
    def run(index, two):
        wide = {"moe_intermediate_size": 512, "num_attention_heads": 16}
        with rank(tmp_path, index=index, model=wide, **two, **SETTINGS) as r:
            speculator = loaded(r)
            expert_rows.clear()
            stock_tokens, stock_hidden = first_draft(speculator)

            apply(draft_rows.install_draft, speculator)
            speculator.prefill_cudagraph_manager = SimpleNamespace(
                run_pw_graph=lambda model, inputs: model(**inputs)
            )
            drafts = [first_draft(speculator), first_draft(speculator, CUDAGraphMode.PIECEWISE)]
            # A piecewise graph is replayed for any number of requests, so it takes every seat.
            assert expert_rows == [TOKENS, len(LAST_ROWS), SETTINGS["max_num_seqs"]]

            for tokens, hidden in drafts:
                assert tokens == stock_tokens and worst_row_error(hidden, stock_hidden) < TOLERANCE
            return hidden.sum().item()

    first, second = on_two_ranks(run)
    assert first == second
