from dataclasses import replace

import pytest
import torch

from glmpatch_kernels.checking import TOLERANCE, worst_row_error
from glmpatch_kernels.nvfp4_moe import reference
from glmpatch_kernels.nvfp4_moe.cases import random_weights
from glmpatch_kernels.nvfp4_moe.config import MoeConfig
from glmpatch_kernels.nvfp4_moe.op import _Call, moe_block
from support.devices import DEVICE, MARKS, ON_GPU, captured, gpu_only, is_hopper

pytestmark = MARKS
EXPERTS, HIDDEN = (256, 6144) if ON_GPU else (32, 2048)
# The interpreter's time goes with the number of blocks.
DECODE = (
    MoeConfig() if ON_GPU else MoeConfig(up_rows=512, up_chunk=256, down_tiles=4, down_chunk=256)
)
PERSISTENT = MoeConfig(64, wgmma=is_hopper(), blocks=132 if ON_GPU else 3, router_tokens=64)
WIDE = replace(PERSISTENT, slots=128, up_span=1, down_span=1, router_tokens=256, router_stages=3)
WITHOUT_WGMMA = replace(PERSISTENT, slots=32, wgmma=False, router_tokens=0)  # as on sm_100
CUTE = MoeConfig(up_stages=3, down_cute=True, down_warps=12)
# The grouped kernels take the interpreter most of a minute a call.
every_path = pytest.mark.parametrize(
    "config",
    [
        pytest.param(DECODE, id="decode"),
        pytest.param(CUTE, id="cute", marks=gpu_only),
        pytest.param(WITHOUT_WGMMA, id="without_wgmma", marks=gpu_only),
        pytest.param(PERSISTENT, id="persistent", marks=gpu_only),
    ],
)


@pytest.fixture(scope="module")
def weights():
    return random_weights(EXPERTS, HIDDEN, DEVICE)


def inputs(tokens):
    torch.manual_seed(tokens)
    return torch.randn(tokens, HIDDEN, device=DEVICE).bfloat16()


def favouring(weights, experts):
    bias = weights.router_bias.clone()
    bias[list(experts)] += 2
    return replace(weights, router_bias=bias)


def assert_matches(x, weights, config, rows=None):
    out = moe_block(x, weights, config)
    rows = reference.settled_rows(x, weights) if rows is None else rows
    assert len(out[rows]) > 0
    assert worst_row_error(out[rows], reference.moe_block(x[rows], weights)) < TOLERANCE


@pytest.mark.parametrize(
    ("tokens", "config"),
    [
        (1, replace(DECODE, lone_token=True, prefetch_down=True)),
        (3, replace(DECODE, down_warps=16, down_chunk=128, router_warps=8)),
        (
            33,
            replace(DECODE, down_chunk=256, down_tiles=1 if ON_GPU else 4),
        ),  # routed in three launches
        (1, replace(WITHOUT_WGMMA, up_span=1, down_span=1)),
        pytest.param(1, DECODE, marks=gpu_only),
        pytest.param(32, replace(DECODE, down_tiles=3, router_warps=8), marks=gpu_only),
        pytest.param(128, DECODE, marks=gpu_only),
        pytest.param(19, replace(DECODE, up_stages=3), marks=gpu_only),  # CuTe DSL
        (11, replace(DECODE, down_sets=3, down_tiles=1 if ON_GPU else 4, router_fused=False)),
        *(
            pytest.param(n, replace(CUTE, down_warps=warps), marks=gpu_only)
            for n, warps in ((1, 16), (11, 12), (32, 16), (64, 12), (90, 12), (128, 8))
        ),
        *(
            pytest.param(n, replace(PERSISTENT, **changes), marks=gpu_only)
            for n, changes in (
                (1000, {"wgmma": False}),
                (300, {"slots": 32, "turns_per_block": 2}),
                (515, {"up_span": 1, "down_span": 1, "router_tokens": 128}),
            )
        ),
    ],
)
def test_matches_fp32(weights, tokens, config):
    assert_matches(inputs(tokens), weights, config)


@pytest.mark.parametrize(
    "config",
    [DECODE, pytest.param(CUTE, marks=gpu_only), replace(PERSISTENT, slots=16)],
    ids=["decode", "cute", "grouped"],
)
def test_all_tokens_on_the_same_experts(weights, config):
    """Each expert then needs several items, the last one part empty."""
    assert_matches(inputs(19), favouring(weights, range(EXPERTS - 8, EXPERTS)), config)


@every_path
def test_ties_go_to_the_lowest_expert(weights, config):
    """Nine experts have one router row and one bias, so the last of them must lose."""
    tied = range(3, 30, 3)
    router, bias = weights.router.clone(), torch.full_like(weights.router_bias, 7.0)
    router[list(tied)] = router[3].clone()
    weights = favouring(replace(weights, router=router, router_bias=bias), tied)
    x = inputs(2)
    assert reference.route(x, weights)[0].tolist() == [list(tied[:8])] * 2
    assert_matches(x, weights, config, rows=slice(None))


@pytest.mark.parametrize("logit", [-30.0, -200.0])
def test_a_large_bias_does_not_swallow_tiny_scores(weights, logit):
    """Recovering a score as (score + bias) - bias would give 0 / 0 here."""
    x, router = inputs(1), torch.zeros_like(weights.router)
    x[:, 0], router[:, 0] = 1, logit
    bias = 12 + torch.arange(EXPERTS, device=DEVICE) / 64
    assert_matches(x, replace(weights, router=router, router_bias=bias), DECODE)


def test_the_bias_keeps_its_fp32_bits(weights):
    bias = 7 + torch.randperm(EXPERTS, device=DEVICE) * 4e-5
    assert len(bias.bfloat16().unique()) == 1
    flat = replace(weights, router=torch.zeros_like(weights.router), router_bias=bias)
    assert_matches(inputs(1), flat, DECODE)


@every_path
def test_gate_and_up_keep_their_own_scales(weights, config):
    scales = weights.global_scales.clone()
    scales[:, 1] = (
        scales[:, 0] * torch.tensor([0.1, 1.25, 10], device=DEVICE).repeat(99)[: EXPERTS + 1]
    )
    assert_matches(inputs(1), replace(weights, global_scales=scales), config)


def test_subnormal_and_zero_block_scales(weights):
    small = {name: getattr(weights, name) % 12 for name in ("gate_up_scales", "down_scales")}
    scales = weights.global_scales.clone()
    scales[:-1] *= 15000
    assert_matches(inputs(1), replace(weights, **small, global_scales=scales), DECODE)


@every_path
def test_padding_rows_do_not_reach_real_ones(weights, config):
    # Rows of NaN choose experts 0 to 7, so make the real rows share their items.
    weights, x = favouring(weights, range(8)), inputs(5)
    clean = moe_block(x, weights, config)
    x[1], x[3], x[4] = torch.nan, torch.inf, 1e30
    assert torch.equal(moe_block(x, weights, config)[[0, 2]], clean[[0, 2]])


@pytest.mark.parametrize(
    "config",
    [DECODE, PERSISTENT, pytest.param(CUTE, marks=gpu_only)],
    ids=["decode", "grouped", "cute"],
)
def test_marked_rows_bring_in_no_expert(weights, config):
    x = inputs(4)
    padding = torch.tensor([False, True, False, True], device=DEVICE)
    call = _Call(x, weights, config, padding)
    if config.slots == 8:
        out = call.decode(None)
        read = call.table.experts[: call.table.size.item()]
    else:
        out = call.grouped()
        read = call.sorted.records[: call.sorted.size.item(), 0].sort().values
    assert read.tolist() == reference.route(x[~padding], weights)[0].unique().tolist()
    assert worst_row_error(out[~padding], reference.moe_block(x[~padding], weights)) < TOLERANCE
    assert out.isfinite().all()


@every_path
def test_a_step_of_nothing_but_padding_runs(weights, config):
    """vLLM captures its graphs on such steps."""
    padding = torch.ones(2, dtype=torch.bool, device=DEVICE)
    assert moe_block(inputs(2), weights, config, padding).isfinite().all()


def test_persistent_blocks_follow_uneven_items_and_skip_padding(weights):
    """Seven experts get 39 rows each, and two more share 39."""
    weights, x = favouring(favouring(weights, range(9)), range(7)), inputs(41)
    padding = torch.arange(41, device=DEVICE) % 20 == 7
    # With one part, a block's six turns go round the ring of the last launch.
    out = moe_block(x, weights, replace(PERSISTENT, combine_parts=1), padding)
    rows = reference.settled_rows(x, weights) & ~padding
    assert worst_row_error(out[rows], reference.moe_block(x[rows], weights)) < TOLERANCE
    assert out.isfinite().all()


@gpu_only
@pytest.mark.parametrize("config", [PERSISTENT, WIDE], ids=["narrow", "wide"])
@pytest.mark.parametrize("tokens", [1, 16, 17, 33, 49, 64, 65, 97, 128, 129, 257, 2100])
def test_persistent_items_of_every_width(weights, config, tokens):
    assert_matches(inputs(tokens), favouring(weights, range(8)), config)


@gpu_only
def test_offsets_past_2_to_the_31(weights):
    """The products of 49,152 tokens are 2.4e9 values."""
    x = inputs(49152)
    rows = reference.settled_rows(x, weights).nonzero()[-32:, 0]
    assert_matches(x, weights, WIDE, rows)


@gpu_only
@pytest.mark.parametrize(
    ("tokens", "config"),
    [
        (1, replace(DECODE, lone_token=True)),
        (6, DECODE),
        (6, CUTE),
        (96, WITHOUT_WGMMA),
        (700, PERSISTENT),
    ],
)
def test_a_graph_follows_new_inputs_bit_for_bit(weights, tokens, config):
    x = inputs(tokens)
    graph, out = captured(lambda: moe_block(moe_block(x, weights, config), weights, config))
    for _ in range(20):
        x.normal_()
        graph.replay()
        first = moe_block(x, weights, config)
        torch.cuda.synchronize()
        assert torch.equal(out, moe_block(first, weights, config))


def test_no_tokens_and_bad_input(weights):
    assert moe_block(inputs(0), weights, DECODE).shape == (0, HIDDEN)
    with pytest.raises(ValueError, match="must be BF16"):
        moe_block(inputs(1).float(), weights, DECODE)
    with pytest.raises(ValueError, match="up to 128 tokens"):
        moe_block(inputs(129), weights, DECODE)
    with pytest.raises(ValueError, match="padding must be"):
        moe_block(inputs(2), weights, DECODE, torch.ones(1, dtype=torch.bool, device=DEVICE))
    with pytest.raises(ValueError, match="router_bias must be"):
        replace(weights, router_bias=weights.router_bias.bfloat16())
