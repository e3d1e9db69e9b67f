"""transformers' model on synthetic weights, and whether those weights make faults visible."""

import copy

import pytest
import torch

from glmpatch.checkpoint import configs, files, reference
from glmpatch.checkpoint.shard_writer import write_shards

TOKENS = torch.randint(256, 2000, (256,), generator=torch.Generator().manual_seed(0)).tolist()
WIDTH = 16


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """`tiny`, but with the real choice of 8 experts from 256."""
    folder = tmp_path_factory.mktemp("routed")
    routing = {"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": WIDTH}
    config = configs.model_config("tiny") | routing
    with files.new_checkpoint(folder, config) as staging:
        write_shards(staging, config)
    return reference.build_model(folder, "cpu")


def median_kl(model, fault):
    """Over the positions whose context is long enough for the indexer to drop most keys."""
    other = copy.deepcopy(model)
    with torch.no_grad():
        for layer in other.model.layers:
            fault(layer)
    p, q = (reference.log_probabilities(each, TOKENS)[128:] for each in (model, other))
    return (p.exp() * (p - q)).sum(-1).median()


def round_activations(layer):
    for module in layer.modules():
        if isinstance(module, torch.nn.Linear) or hasattr(module, "variance_epsilon"):
            module.register_forward_hook(lambda _, inputs, out: out.bfloat16().float())


def round_bias(layer):
    if hasattr(layer.mlp, "gate"):
        bias = layer.mlp.gate.e_score_correction_bias
        bias.copy_(bias.bfloat16())


def swap_scales(layer):
    """As if gate and up took each other's global scale, which is 3x apart."""
    if hasattr(layer.mlp, "experts"):
        layer.mlp.experts.gate_up_proj[:, :WIDTH] /= 3
        layer.mlp.experts.gate_up_proj[:, WIDTH:] *= 3


def shift_indices(layer):
    if indexer := layer.self_attn.indexer:
        indexer.register_forward_hook(lambda _, inputs, indices: (indices - 1).clamp(min=0))


@pytest.mark.parametrize("fault", [round_bias, swap_scales, shift_indices])
def test_a_fault_stands_out_from_rounding(model, fault):
    assert median_kl(model, fault) > max(0.05, 20 * median_kl(model, round_activations))


def test_tokens_spread_over_the_experts(model):
    chosen = []
    router = model.model.layers[-1].mlp.gate
    with router.register_forward_hook(lambda _, inputs, out: chosen.append(out[2])):
        reference.log_probabilities(model, TOKENS)
    loads = chosen[0].flatten().bincount(minlength=256)
    assert (loads > 0).sum() > 240
    assert loads.max() < 4 * loads.float().mean()


def test_each_row_is_a_peaked_distribution_given_only_earlier_tokens(stand_ins):
    model = reference.build_model(stand_ins["mapika"], "cpu")
    rows = reference.log_probabilities(model, TOKENS[:60])
    torch.testing.assert_close(rows.exp().sum(-1), torch.ones(60))
    assert 0.2 < rows.exp().amax(-1).mean() < 0.8
    shorter = reference.log_probabilities(model, TOKENS[:20])
    torch.testing.assert_close(shorter, rows[:20], atol=1e-3, rtol=0)


def test_every_rms_norm_has_the_epsilon_of_the_config(model):
    assert {m.variance_epsilon for m in model.modules() if hasattr(m, "variance_epsilon")} == {1e-5}
