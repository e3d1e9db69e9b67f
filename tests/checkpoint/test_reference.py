"""transformers' model on synthetic weights, and whether those weights make faults visible."""

import copy

import pytest
import torch

from glmpatch.checkpoint import configs, files, nvfp4, reference
from glmpatch.checkpoint.weights import write_shards
from support.reference_draft import accepted_drafts, build_draft

TOKENS = torch.randint(256, 2000, (256,), generator=torch.Generator().manual_seed(0)).tolist()
WIDTH = 16


def routed_model(folder, changes):
    """`tiny`, but with the real choice of 8 experts from 256."""
    routing = {"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": WIDTH}
    config = configs.model_config("tiny") | routing | changes
    with files.new_checkpoint(folder, config) as staging:
        write_shards(staging, config)
    return reference.build_model(folder, "cpu")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return routed_model(tmp_path_factory.mktemp("routed"), {})


@pytest.fixture(scope="module")
def accepting(tmp_path_factory):
    """The model and its draft. At `tiny`'s width, unrelated tokens are too much alike."""
    folder = tmp_path_factory.mktemp("accepting")
    marked = configs.with_marker(configs.model_config("tiny"), accepting=True)
    changes = {"hidden_size": 512, "index_topk": 160}
    model = routed_model(folder, changes | {configs.MARKER: marked[configs.MARKER]})
    return model, build_draft(folder, model)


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


def test_faults_stand_out_where_drafts_are_accepted_too(accepting):
    model, _ = accepting
    noise = median_kl(model, round_activations)
    for fault in (round_bias, swap_scales, shift_indices):
        # One successor often leads by far, so the median is lower than with plain weights.
        assert median_kl(model, fault) > max(0.001, 20 * noise), fault


def acceptance(model, draft, change=lambda draft: None):
    """The share of accepted drafts, three at a time."""
    draft = copy.deepcopy(draft)
    with torch.no_grad():
        change(draft)
    return accepted_drafts(model, draft, TOKENS, 3).float().mean()


def quantise_experts(draft):
    """As the draft_nvfp4 patch does."""
    for weight in (draft.mlp.experts.gate_up_proj, draft.mlp.experts.down_proj):
        scales = weight.abs().amax((1, 2)) / nvfp4.RANGE
        weight.copy_(nvfp4.dequantise(*nvfp4.quantise(weight, scales), scales))


def misroute(draft):
    draft.mlp.gate.weight.copy_(draft.mlp.gate.weight.roll(1, 0))


def mute_attention(draft):
    draft.self_attn.o_proj.weight.zero_()


def test_drafts_are_accepted_on_their_merits(accepting):
    sound = acceptance(*accepting)
    assert 0.5 < sound < 0.9
    assert max(0.5, sound - 0.05) < acceptance(*accepting, quantise_experts) < 0.9
    for fault in (misroute, mute_attention):
        assert acceptance(*accepting, fault) < sound - 0.1, fault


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
