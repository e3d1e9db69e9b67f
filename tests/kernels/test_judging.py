"""The measure that admits a kernel: it passes a perfect one, and catches a planted fault."""

from dataclasses import replace

import pytest
import torch

from glmpatch_kernels.checking import TOLERANCE, worst_row_error
from glmpatch_kernels.indexer.cases import pages_of
from glmpatch_kernels.projection import cases, reference
from glmpatch_kernels.projection.layout import CacheSlots, Queries
from glmpatch_kernels.sparse_mla.layout import LATENT, PAGE

E4M3 = torch.float8_e4m3fn
both_chips = pytest.mark.parametrize("blackwell", [False, True])


@pytest.fixture(scope="module")
def base():
    torch.manual_seed(0)
    return cases.random_weights(256, "cpu", indexer=True, blackwell=True)


def plausible(weights, blackwell, kv_gain=1.0, q_gain=1.0, spread=0.0):
    """With vLLM's scales of 1, and RoPE rows of very unequal sizes."""
    qkv_a = weights.qkv_a.float()
    qkv_a[-64:] *= (torch.randn(32) * spread).exp().repeat_interleave(2)[:, None]
    return replace(
        weights,
        qkv_a=qkv_a.bfloat16(),
        kv_gain=weights.kv_gain * kv_gain,
        q_gain=weights.q_gain * q_gain,
        cache_scale=1.0,
        query_scale=1.0 if blackwell else None,
        indexer=replace(weights.indexer, packed_scales=False),
    )


def scaled(values):
    groups = values.unflatten(-1, (-1, 128))
    scales = (groups.abs().amax(-1, keepdim=True) / 448).log2().ceil().exp2()
    return (groups / scales).to(E4M3).flatten(-2), scales[..., 0]


def error_of(weights, blackwell, fault=lambda results: None):
    """Of a kernel that computes in FP32, has `fault`, and rounds once to the chip's formats."""
    x, positions = torch.randn(PAGE, 256).bfloat16(), torch.randint(cases.POSITIONS, (PAGE,))
    results = reference._unweighted(x, positions, weights)
    fault(results)
    key, query = results["key"], results["query"]
    if blackwell:
        fields, query = [key.clamp(-448, 448).to(E4M3)], query.clamp(-448, 448).to(E4M3)
    else:
        fields, query = [*scaled(key[:, :LATENT]), key[:, LATENT:].bfloat16()], query.bfloat16()
    rows = torch.cat([field.contiguous().view(torch.uint8) for field in fields], dim=1)
    index_query, scales = scaled(results["index_query"])
    queries = Queries(query, index_query, (results["head_weights"] * scales)[..., 0])
    caches = rows[None], pages_of(*scaled(results["index_key"]))
    slots = [CacheSlots(cache, torch.arange(PAGE)) for cache in caches]
    return reference.error(x, positions, weights, *slots, queries)


@both_chips
@pytest.mark.parametrize(
    "sizes",
    [{}, {"kv_gain": 0.02, "spread": 1}, {"kv_gain": 0.002}, {"q_gain": 0.01}, {"kv_gain": 300}],
)
def test_a_perfect_kernel_passes(base, blackwell, sizes):
    assert error_of(plausible(base, blackwell, **sizes), blackwell) < TOLERANCE / 3


@both_chips
def test_bf16_intermediates_pass(base, blackwell):
    def round_twice(results):
        for value in results.values():
            value.copy_((value * 1.37).bfloat16().float().div(1.37).bfloat16())

    weights = plausible(base, blackwell, kv_gain=0.02, spread=1)
    assert error_of(weights, blackwell, round_twice) < TOLERANCE


FAULTS = {
    "latent 5% large": lambda results: results["key"][:, :LATENT].mul_(1.05),
    "key's RoPE backwards": lambda results: results["key"][:, LATENT + 1 :: 2].neg_(),
    "one row unwritten": lambda results: results["key"][7, :LATENT].zero_(),
    "query 3% large": lambda results: results["query"].mul_(1.03),
    "one head's RoPE lost": lambda results: results["query"][5, 2, LATENT:].zero_(),
    "one NaN": lambda results: results["query"][9, 0, 0].fill_(torch.nan),
    "index key shifted": lambda results: results["index_key"].add_(0.03),
    "head weights 3% large": lambda results: results["head_weights"].mul_(1.03),
}


@both_chips
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(base, blackwell, fault):
    weights = plausible(base, blackwell, kv_gain=0.02, spread=1)
    assert not error_of(weights, blackwell, FAULTS[fault]) <= TOLERANCE


def test_rounding_to_bf16_never_nears_the_tolerance():
    """So the ops with BF16 results are judged against FP32 itself, which is stricter."""
    worst = torch.tensor([[1 + 2**-8]]) * torch.logspace(-60, 60, 121, base=2)[:, None]
    assert worst_row_error(worst.bfloat16(), worst) < TOLERANCE / 2
