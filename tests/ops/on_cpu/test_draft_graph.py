"""The draft_graph patch on vLLM's own metadata builder."""

from dataclasses import fields

import pytest
import torch

from support.vllm_layers import rank, receipt

# isort: split
from vllm.model_executor.layers.attention import sparse_mla_attention
from vllm.models.deepseek_v32.attention import DeepseekV32Attention
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.mla import flashmla_sparse
from vllm.v1.kv_cache_interface import MLAAttentionSpec

REQUESTS = 3
MTP = {"method": "mtp", "num_speculative_tokens": 3}
SIZES = {"max_num_seqs": REQUESTS, "max_num_batched_tokens": 4 * REQUESTS}


@pytest.fixture(autouse=True)
def without_a_driver(monkeypatch):
    """Pinned memory needs one, and so does FlashMLA's plan, which is empty until its first call."""
    monkeypatch.setattr(flashmla_sparse, "get_mla_metadata", lambda: (None, None))
    monkeypatch.setattr(sparse_mla_attention, "PIN_MEMORY", False)


def builder_of(r):
    selection = torch.empty(4 * REQUESTS, r.hf_config.index_topk, dtype=torch.int32)
    layer = DeepseekV32Attention(r.config, r.hf_config, "model.layers.3.self_attn", selection)
    spec = MLAAttentionSpec(block_size=64, num_kv_heads=1, head_size=576, dtype=torch.uint8)
    return layer.attn_backend.get_builder_cls()(spec, [layer.layer_name], r.config, "cpu")


def batch(tokens_each, lengths):
    starts = tokens_each * torch.arange(REQUESTS + 1, dtype=torch.int32)
    return CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        seq_lens=lengths,
        num_reqs=REQUESTS,
        num_actual_tokens=tokens_each * REQUESTS,
        max_query_len=tokens_each,
        max_seq_len=512,
        block_table_tensor=torch.arange(8 * REQUESTS, dtype=torch.int32).view(REQUESTS, 8),
        slot_mapping=torch.arange(tokens_each * REQUESTS),
    )


def contents(metadata):
    values = {each.name: getattr(metadata, each.name) for each in fields(metadata)}
    return {name: repr(value) for name, value in values.items()}


def test_refreshed_metadata_is_what_vllm_would_build(tmp_path):
    with rank(tmp_path, speculative_config=MTP, **SIZES) as r:
        builder, lengths = builder_of(r), torch.tensor([70, 127, 300], dtype=torch.int32)
        assert builder.supports_draft_decode_metadata_update
        captured = builder.build(0, batch(1, lengths))
        lengths += 1
        expected = contents(builder.build(0, batch(1, lengths)))
        builder.build(0, batch(4, lengths))  # another step overwrites the builder's buffer
        assert contents(captured) != expected
        builder.update_draft_decode_metadata(captured)
        assert contents(captured) == expected
        assert receipt("draft_graph")["launches"] == {"map_tokens": 1}


@pytest.mark.parametrize(
    ("options", "reasons"),
    [
        ({}, []),
        ({"speculative_config": MTP, "model": {"num_attention_heads": 64}}, ["few heads"]),
    ],
)
def test_other_settings_stay_stock(tmp_path, options, reasons):
    with rank(tmp_path, **options, **SIZES) as r:
        assert not builder_of(r).supports_draft_decode_metadata_update
        declined = receipt("draft_graph")["declined"]
        assert all(part in reason for part, reason in zip(reasons, declined, strict=True))
