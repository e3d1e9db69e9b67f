from dataclasses import replace

import pytest
import torch

from glmpatch_kernels.checking import TOLERANCE
from glmpatch_kernels.indexer import cases, op, reference
from glmpatch_kernels.indexer.config import IndexerConfig
from glmpatch_kernels.indexer.layout import DIM, HEADS, PAGE, IndexKeys
from support.devices import DEVICE, MARKS, ON_GPU, captured, gpu_only

pytestmark = MARKS
K = 2048 if ON_GPU else 16
CONFIG = IndexerConfig() if ON_GPU else IndexerConfig(blocks=3)
# One for each path: few keys, no groups, one level of groups, two, and the most there can be.
LENGTHS = [K + 1, 8 * K, 8 * K + 1, 64 * K + 1, 512 * K]


def select(query, keys):
    out = torch.full((len(keys.lengths), K), 7, dtype=torch.int32, device=DEVICE)
    op.select(*query, keys, out, CONFIG)
    return out


def select_from(scores):
    """Every dot product is 1, so each key's score is exactly its scale."""
    padded = torch.nn.functional.pad(scores, (0, -len(scores) % PAGE), value=torch.inf)
    cache = cases.pages_of(torch.ones(len(padded), DIM, device=DEVICE), padded)
    table = torch.arange(len(cache), dtype=torch.int32, device=DEVICE)[None]
    keys = IndexKeys(cache, table, table.new_tensor([len(scores)]), len(scores), False)
    query = torch.zeros(1, HEADS, DIM, device=DEVICE)
    query[0, 0, 0] = 1
    return select((query.to(torch.float8_e4m3fn), query[:, :, 0].contiguous()), keys)[0]


def few_winners(uniform):
    return (uniform < K / 20 / len(uniform)).float()


SCORES = {
    "spread": lambda uniform: (uniform - 0.9) * 50,
    "clustered": lambda uniform: 1 + uniform * 2e-5,
    "all tied": lambda uniform: uniform * 0 - 3,
    "few winners": few_winners,
    "signed zeros": lambda uniform: (uniform - 0.5) * 0,
    "infinite": lambda uniform: (few_winners(uniform) - 0.5) * torch.inf,
    "nan": lambda uniform: torch.where(few_winners(uniform) > 0, torch.nan, uniform),
    "rising": lambda uniform: uniform.sort().values,
}


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("kind", SCORES)
def test_selection_is_a_stable_sort(kind, length):
    if not ON_GPU and length == LENGTHS[-1] and kind != "clustered":
        pytest.skip("slow in the interpreter")
    torch.manual_seed(length)
    scores = SCORES[kind](torch.rand(length, device=DEVICE))
    assert select_from(scores).tolist() == reference.best(scores.cpu(), K).tolist()


@pytest.mark.parametrize("packed_scales", [False, True])
def test_long_short_and_padding_rows_in_one_launch(packed_scales):
    torch.manual_seed(0)
    keys = cases.random_keys([9 * K, -1, 0, 1, K - 1, K, K + 1, 5 * K], packed_scales, DEVICE)
    keys.page_table[1:3] = -1
    query = cases.random_query(8, DEVICE)
    assert reference.error(*query, keys, select(query, keys)) < TOLERANCE


def test_draft_tokens_share_their_requests_pages():
    keys = cases.random_keys([3 * K - 1, 3 * K, 2 * K, 2 * K + 1], False, DEVICE)
    keys, query = replace(keys, page_table=keys.page_table[:2]), cases.random_query(4, DEVICE)
    assert reference.error(*query, keys, select(query, keys)) < TOLERANCE


@gpu_only
def test_a_graph_follows_a_growing_context():
    keys, query = cases.random_keys([70 * K] * 2, False, DEVICE), cases.random_query(2, DEVICE)
    graph, out = captured(lambda: select(query, keys))
    for length in (5, 70 * K, 3 * K, 20 * K):
        keys.lengths.fill_(length)
        graph.replay()
        assert reference.error(*query, keys, out) < TOLERANCE


def test_too_long_a_context_is_named():
    keys = replace(cases.random_keys([K], False, DEVICE), longest=512 * K + 1)
    with pytest.raises(ValueError, match="is over"):
        select(cases.random_query(1, DEVICE), keys)
