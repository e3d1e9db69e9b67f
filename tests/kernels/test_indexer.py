from dataclasses import replace

import pytest
import torch

from glmpatch_kernels.checking import TOLERANCE
from glmpatch_kernels.indexer import cases, op, reference
from glmpatch_kernels.indexer.config import IndexerConfig, candidates
from glmpatch_kernels.indexer.layout import DIM, GROUP, HEADS, PAGE, IndexKeys
from support.devices import DEVICE, MARKS, ON_GPU, captured, gpu_only

pytestmark = MARKS
K = 2048 if ON_GPU else 16
CONFIG = IndexerConfig() if ON_GPU else IndexerConfig(blocks=3, single_blocks=3, select_blocks=7)
# One tile, two, the fewest slices, slices of several tiles, and the most there can be.
LENGTHS = [K + 1, 4 * K, 4 * K + 1, 64 * K + 1, 512 * K]


def select(query, keys, config=CONFIG, workspace=None):
    out = torch.full((len(keys.lengths), K), 7, dtype=torch.int32, device=DEVICE)
    op.select(*query, keys, out, config, workspace)
    return out


def select_from(scores):
    """Every dot product is 1, so a key's score is exactly its scale. By each path."""
    padded = torch.nn.functional.pad(scores, (0, -len(scores) % PAGE), value=torch.inf)
    cache = cases.pages_of(torch.ones(len(padded), DIM, device=DEVICE), padded)
    table = torch.arange(len(cache), dtype=torch.int32, device=DEVICE)[None]
    keys = IndexKeys(cache, table, table.new_tensor([len(scores)]), len(scores), False)
    query = torch.zeros(1, HEADS, DIM, device=DEVICE)
    query[0, 0, 0] = 1
    query = (query.to(torch.float8_e4m3fn), query[:, :, 0].contiguous())
    found = [select(query, each)[0] for each in (keys, replace(keys, requests=table[0, :1]))]
    lengths = torch.nn.functional.pad(keys.lengths, (0, 2 * GROUP))
    among_many = replace(keys, lengths=lengths, requests=lengths * 0)
    queries = [torch.cat([each] * len(lengths)) for each in query]
    return [*found, select(queries, among_many)[0]]


def few_winners(uniform):
    return (uniform < K / 20 / len(uniform)).float()


def positions(uniform):
    return torch.arange(len(uniform), device=DEVICE)


SCORES = {
    "spread": lambda uniform: (uniform - 0.9) * 50,
    "clustered": lambda uniform: 1 + uniform * 2e-5,
    "all tied": lambda uniform: uniform * 0 - 3,
    "few winners": few_winners,
    "signed zeros": lambda uniform: (uniform - 0.5) * 0,
    "infinite": lambda uniform: (few_winners(uniform) - 0.5) * torch.inf,
    "nan": lambda uniform: torch.where(few_winners(uniform) > 0, torch.nan, uniform),
    "rising": lambda uniform: uniform.sort().values,
    "one passage": lambda uniform: uniform + ((positions(uniform) - len(uniform) / 3).abs() < K),
    # The good keys share a few minima, so the bound is weak and the shortlists are long.
    "periodic": lambda uniform: uniform + (positions(uniform) % 16 == 0),
}


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("kind", SCORES)
def test_selection_is_a_stable_sort(kind, length):
    if not ON_GPU and length == LENGTHS[-1] and kind != "clustered":
        pytest.skip("slow in the interpreter")
    torch.manual_seed(length)
    scores = SCORES[kind](torch.rand(length, device=DEVICE))
    for selection in select_from(scores):
        assert selection.tolist() == reference.best(scores.cpu(), K).tolist()


@pytest.mark.parametrize("packed_scales", [False, True])
@pytest.mark.parametrize("more", [[], [0]], ids=["few", "many"])
def test_long_short_and_padding_rows_in_one_launch(packed_scales, more):
    torch.manual_seed(0)
    lengths = [9 * K, -1, 0, 1, K - 1, K, K + 1, 5 * K, *more]
    keys = cases.random_keys(lengths, packed_scales, DEVICE)
    keys.page_table[1:3] = -1
    query = cases.random_query(len(lengths), DEVICE)
    assert reference.error(*query, keys, select(query, keys)) < TOLERANCE


@pytest.mark.parametrize(("blocks", "select_blocks"), [(1, 1), (14, 6), (400, 400)])
@pytest.mark.parametrize("tokens", [2, 8, 9])
def test_any_grid_and_any_stale_workspace_give_the_same_selection(tokens, blocks, select_blocks):
    torch.manual_seed(0)
    keys = cases.random_keys([21 * K, *[0] * (tokens - 2), 5 * K], False, DEVICE)
    query = cases.random_query(tokens, DEVICE)
    config = replace(CONFIG, blocks=blocks, single_blocks=blocks, select_blocks=select_blocks)
    size = op.workspace_bytes(tokens, keys.longest, K, config)
    for stale in (0, 255):
        workspace = torch.full((size,), stale, dtype=torch.uint8, device=DEVICE)
        assert torch.equal(select(query, keys, config, workspace), select(query, keys))
    least = op.workspace_bytes(min(tokens, GROUP), keys.longest, K, config)
    for misfit in (workspace[: least - 16], workspace.repeat(2)[1:]):
        with pytest.raises(ValueError, match="workspace must"):
            select(query, keys, config, misfit)


@pytest.mark.parametrize("config", candidates(90))
def test_every_candidate_selects_the_same_for_a_group_alone_as_among_others(config):
    torch.manual_seed(0)
    # Two groups to a request, with drafts across a page's end, mixed lengths, and padding.
    long = [72 * K + n for n in range(-1, 3)]
    contexts = [*long, K, 4 * K + 1, 3 * K, 37 * K, 0, -1, 0, 0, 5, K + 1, 2 * K, 0]
    keys, query = cases.random_keys([long[-1]] * 2, False, DEVICE), cases.random_query(16, DEVICE)
    keys = replace(keys, lengths=keys.lengths.new_tensor(contexts))
    config = config if ON_GPU else replace(config, blocks=5, single_blocks=5, select_blocks=9)
    expected = select(query, keys, config)
    assert reference.error(*query, keys, expected) < TOLERANCE
    size = op.workspace_bytes(4, keys.longest, K, config)
    for stale in (0, 255):  # Each group takes a turn, and so makes a lone pass.
        workspace = torch.full((size,), stale, dtype=torch.uint8, device=DEVICE)
        assert torch.equal(select(query, keys, config, workspace), expected)


def test_draft_tokens_share_their_requests_pages():
    keys = cases.random_keys([3 * K - 1, 3 * K, 2 * K, 2 * K + 1], False, DEVICE)
    keys, query = replace(keys, page_table=keys.page_table[:2]), cases.random_query(4, DEVICE)
    assert reference.error(*query, keys, select(query, keys)) < TOLERANCE


@pytest.mark.parametrize("packed_scales", [False, True])
def test_requests_of_any_size_share_the_passes_over_their_keys(packed_scales):
    torch.manual_seed(0)
    # Groups of four tokens that hold three requests, one, and only part of one.
    contexts = [[9 * K], [K, K + 1], [4 * K + n for n in range(-2, 4)], [5, 0, 0], [12 * K]]
    keys, query = cases.ragged_keys(contexts, packed_scales, DEVICE), cases.random_query(13, DEVICE)
    config = replace(CONFIG, blocks=7, single_blocks=7)
    size = op.workspace_bytes(13, keys.longest, K, config)
    for stale in (0, 255) if ON_GPU else (0,):
        workspace = torch.full((size,), stale, dtype=torch.uint8, device=DEVICE)
        assert reference.error(*query, keys, select(query, keys, config, workspace)) < TOLERANCE


@pytest.mark.parametrize("groups", [range(0, 4, 3), range(1, 4, 2), range(2, 3), range(0)])
def test_some_groups_get_what_they_get_among_all(groups):
    torch.manual_seed(0)
    contexts = [[9 * K] * 3, [5], [6 * K + n for n in range(7)], [K + 1, 20 * K]]
    keys, query = cases.ragged_keys(contexts, False, DEVICE), cases.random_query(13, DEVICE)
    expected = select(query, keys)[[token for token in range(13) if token // 4 in groups]]
    for room in (13, 5):  # In the second, groups take turns.
        size = op.workspace_bytes(room, keys.longest, K, CONFIG)
        workspace = torch.empty(size, dtype=torch.uint8, device=DEVICE)
        op.select(*query, keys, out := torch.zeros_like(expected), CONFIG, workspace, groups)
        assert torch.equal(out, expected)


def test_requests_without_drafts_are_dealt_in_groups_too():
    torch.manual_seed(0)
    keys = cases.random_keys([K + 1, 0, 3, 2 * K, 9 * K, 5 * K, -1, 3 * K, 6 * K], False, DEVICE)
    query = cases.random_query(9, DEVICE)
    expected = select(query, keys)
    assert reference.error(*query, keys, expected) < TOLERANCE
    op.select(*query, keys, out := torch.zeros_like(expected[4:]), CONFIG, groups=range(1, 3))
    assert torch.equal(out, expected[4:])


def test_a_long_context_among_many_short_ones():
    """There are more tokens than either kernel looks at in one go."""
    torch.manual_seed(0)
    contexts = [[3] * 515, [70 * K, 70 * K + 1], [2] * 3, [5 * K]]
    keys, query = cases.ragged_keys(contexts, False, DEVICE), cases.random_query(521, DEVICE)
    rows = [0, 514, 515, 516, 517, 520]
    assert reference.error(*query, keys, select(query, keys), rows) < TOLERANCE


@gpu_only
@pytest.mark.parametrize("lone", [False, True])
def test_a_graph_follows_a_growing_context(lone):
    keys, query = cases.random_keys([70 * K] * 2, False, DEVICE), cases.random_query(2, DEVICE)
    keys = cases.as_one_request(keys) if lone else keys
    graph, out = captured(lambda: select(query, keys))
    for length in (5, 70 * K, 3 * K, 20 * K):
        keys.lengths.fill_(length)
        graph.replay()
        assert reference.error(*query, keys, out) < TOLERANCE


def test_too_long_a_context_is_named():
    keys = replace(cases.random_keys([K], False, DEVICE), longest=512 * K + 1)
    with pytest.raises(ValueError, match="is over"):
        select(cases.random_query(1, DEVICE), keys)
