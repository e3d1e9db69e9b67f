from dataclasses import replace

import pytest
import torch

from glmpatch_kernels.checking import TOLERANCE
from glmpatch_kernels.prompt_attention import cases
from glmpatch_kernels.prompt_attention.config import PromptConfig
from glmpatch_kernels.prompt_attention.layout import Rows
from glmpatch_kernels.sparse_mla.layout import PLAIN_ROW, SCALED_ROW
from support.devices import DEVICE, MARKS, ON_GPU, captured, gpu_only

pytestmark = MARKS
SELECTED = 2048 if ON_GPU else 64
# In the interpreter, blocks so small that a few tokens cross their borders.
CONFIG = PromptConfig(tiles=8) if ON_GPU else PromptConfig(tiles=1, queries=16, keys=16)


def rows_of(requests, tokens, unused=0):
    starts, lengths = cases.boundaries([*requests, *[(0, 0)] * unused], DEVICE)
    found = Rows.of(starts, lengths, tokens, decode=2, selected=8)
    return {name: column.tolist() for name, column in vars(found).items()}


@pytest.mark.parametrize("unused", [0, 3])
def test_only_a_short_prompt_reads_its_own_keys(unused):
    # A decode, a prompt as short as one, prompts that end at the top k and past it, and padding.
    rows = rows_of([(3, 2), (0, 1), (5, 3), (6, 3)], 11, unused)
    assert rows["requests"] == [0, 0, 1, 2, 2, 2, 3, 3, 3, 3 + unused, 3 + unused]
    assert rows["contexts"] == [4, 5, 1, 6, 7, 8, 7, 8, 9, 0, 0]
    assert rows["cached"] == [4, 5, 0, 5, 5, 5, 7, 8, 9, 0, 0]
    assert rows["first"] == [11, 11, 2, 3, 3, 3, 11, 11, 11, 11, 11]


@pytest.mark.parametrize("row", [SCALED_ROW, PLAIN_ROW] if ON_GPU else [SCALED_ROW])
def test_prompts_beside_decodes_match_fp32_whatever_the_padding_holds(row):
    torch.manual_seed(0)
    requests = [(3 * SELECTED, 1), (0, 17), (9, 1), (SELECTED - 5, 5)]
    step = cases.random_step(requests, 26, SELECTED, row, DEVICE)
    for tensor in (step.own.heads, step.own.rope, step.queries.nope):
        tensor[24:] = torch.nan
    out = step.run(CONFIG)
    assert step.error(out, range(24)) < TOLERANCE
    assert not out[24:].any()


@gpu_only
@pytest.mark.parametrize(("queries", "keys", "tiles"), [(64, 32, 32), (64, 64, 3), (128, 64, 16)])
def test_long_prompts_in_a_graph(queries, keys, tiles):
    torch.manual_seed(0)
    requests = [(5000, 4), (0, 2048), (700, 300), (0, 1), (2048, 65)]
    step = cases.random_step(requests, 2560, SELECTED, SCALED_ROW, DEVICE)
    graph, out = captured(lambda: step.run(PromptConfig(tiles, queries=queries, keys=keys)))
    out.fill_(torch.nan)
    graph.replay()
    assert step.error(out, [*range(0, 2560, 37), 2051, 2052, 2351, 2352, 2353]) < TOLERANCE


def test_keys_of_another_shape_are_named():
    step = cases.random_step([(0, 1)], 1, SELECTED, PLAIN_ROW, DEVICE)
    with pytest.raises(ValueError, match="heads must be contiguous"):
        replace(step, own=replace(step.own, heads=step.own.heads[..., :192])).run(CONFIG)


def test_a_step_without_any_cached_key_matches_fp32():
    torch.manual_seed(0)
    step = cases.random_step([(0, 5)], 6, SELECTED, SCALED_ROW, DEVICE)
    out = step.run(CONFIG)
    assert step.error(out, range(5)) < TOLERANCE
    assert not out[5:].any()
