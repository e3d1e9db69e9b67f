"""The moe and gate_up_scales patches on vLLM's own MoE block and post-load step."""

import pytest
import torch

from support.vllm_layers import (
    EXPERTS,
    HIDDEN,
    interleave_scales_on_cpu,
    on_two_ranks,
    rank,
    receipt,
)

# isort: split
from vllm.forward_context import set_forward_context
from vllm.model_executor.models.deepseek_v2 import DeepseekV2MoE
from vllm.model_executor.warmup.deep_gemm_warmup import deep_gemm_warmup

from glmpatch import GlmpatchError
from glmpatch.checkpoint.nvfp4 import dequantise
from glmpatch.ops.moe.adapter import STATE
from glmpatch_kernels.checking import TOLERANCE, worst_row_error
from glmpatch_kernels.nvfp4_moe import layout, op, reference
from glmpatch_kernels.nvfp4_moe.config import MoeConfig

QUICK = MoeConfig(up_rows=512, up_chunk=256, down_tiles=4)
MATRICES = ("w13_weight", "w13_weight_scale", "w2_weight", "w2_weight_scale")
DRAFT_LAYER = 7
# Like Humming, this backend does not share our order; unlike it, it loads without a GPU.
OWN_ORDER = {"moe_backend": "emulation"}


class Block:
    """A block whose gate and up scales differ, and a copy of its checkpoint's tensors."""

    def __init__(self, rank, layer=3):
        config, prefix = rank.config, f"model.layers.{layer}.mlp"
        self.mlp = DeepseekV2MoE(
            rank.hf_config, config.parallel_config, config.quant_config, False, prefix
        )
        self.model, self.experts = rank.fill(self.mlp, "mlp"), self.mlp.experts.routed_experts
        for name, scales in self.mlp.named_parameters():
            if name.endswith(("w13_weight_scale_2", "gate_up_proj.weight_scale_2")):
                scales.data[..., 1] *= torch.linspace(0.3, 3, scales.numel() // 2).float().squeeze()
        self.stored = {
            name.removeprefix("experts.routed_experts."): tensor.data.clone()
            for name, tensor in self.mlp.named_parameters()
        }

    def bytes_now(self):
        return [getattr(self.experts, name).data.view(torch.uint8) for name in MATRICES]

    def has_order(self, ours):
        expected = [self.stored[name].view(torch.uint8) for name in MATRICES]
        if ours:
            expected[:2] = layout.to_stored_order(*expected[:2], gated=True)
            expected[2:] = layout.to_stored_order(*expected[2:], gated=False)
        return all(map(torch.equal, self.bytes_now(), expected))

    @property
    def adopted(self):
        return STATE.get(self.mlp) is not None

    def error(self):
        """Of one token's forward pass, against FP32 from the checkpoint's tensors."""
        x = torch.randn(1, HIDDEN, generator=torch.Generator().manual_seed(1))
        return worst_row_error(self.mlp(x), self._expected(x[0].float())[None])

    def _expected(self, x):
        def matrices(name, expert=...):
            weight = self.stored[name][expert]
            if weight.dtype == torch.bfloat16:
                return weight.float()
            scale = self.stored[f"{name}_scale_2"][expert].reshape(-1)
            values, blocks = (
                part.unflatten(0, (len(scale), -1))
                for part in (weight, self.stored[f"{name}_scale"][expert])
            )
            return dequantise(values, blocks, scale).flatten(0, 1)

        def mlp(gate_up, down):
            gate, up = (gate_up @ x).chunk(2)
            return down @ (torch.nn.functional.silu(gate) * up)

        scores = (matrices("gate.weight") @ x).sigmoid()
        chosen = (scores + self.stored["gate.e_score_correction_bias"]).topk(8).indices
        out = mlp(*(matrices(f"shared_experts.{p}_proj.weight") for p in ("gate_up", "down")))
        for expert in chosen:
            share = 2.5 * scores[expert] / scores[chosen].sum()
            out += share * mlp(matrices("w13_weight", expert), matrices("w2_weight", expert))
        return out


def reason():
    (text,) = receipt("moe")["declined"]
    return text


def fp32_kernel(x, weights, *_):
    """Stands in for our kernels where a case is about who decides, since they take seconds."""
    return reference.moe_block(x, weights)


def zero_kernel(x, *_):
    return torch.zeros_like(x)


def test_one_ranks_failure_sends_all_ranks_to_stock(tmp_path):
    def run(index, two):
        op.moe_block = zero_kernel if index == 1 else fp32_kernel
        with rank(
            tmp_path, index=index, model={"moe_intermediate_size": 512}, **two, **OWN_ORDER
        ) as r:
            r.plan("moe", {1: QUICK})
            block = Block(r)
            r.finish_loading(block.model)
            return block.adopted, block.has_order(ours=False), reason()

    for adopted, restored, text in on_two_ranks(run):
        assert restored and not adopted
        assert text.startswith("on rank 1, the block at 1 tokens differs from FP32")


def test_hopper_reorders_in_place_and_serves(tmp_path):
    with rank(tmp_path) as r:
        r.plan("moe", {1: QUICK})
        block = Block(r)
        assert block.experts.quant_method.nvfp4_backend.name == "HUMMING"
        addresses = [tensor.data_ptr() for tensor in block.bytes_now()]
        r.finish_loading(block.model)
        assert receipt("moe")["chosen"] and not receipt("moe")["declined"]
        assert block.has_order(ours=True)
        w = STATE.get(block.mlp).weights
        read = (w.gate_up, w.gate_up_scales, w.down, w.down_scales)
        assert [tensor.data_ptr() for tensor in read] == addresses
        assert block.error() <= TOLERANCE
        assert receipt("moe")["launches"] == {"decode": 1}
        # It inspects every block, and Humming's config comes from the conversion that was skipped.
        deep_gemm_warmup(block.model, 1)
        with pytest.raises(GlmpatchError, match="Reloading weights"):
            block.experts.quant_method.process_weights_after_loading(block.experts)


def test_sm_100_reads_vllms_tensors_with_the_original_scales(tmp_path):
    interleave_scales_on_cpu()
    with rank(tmp_path, major=10, layout="mapika") as r:
        r.plan("moe", {1: QUICK, 2: None})
        block = Block(r)
        assert block.stored["shared_experts.down_proj.weight"].dtype == torch.uint8
        r.finish_loading(block.model)
        assert not receipt("moe")["declined"]
        w = STATE.get(block.mlp).weights
        read = (w.gate_up, w.gate_up_scales, w.down, w.down_scales)
        assert [t.data_ptr() for t in read] == [t.data_ptr() for t in block.bytes_now()]
        assert not torch.allclose(
            block.experts.w2_weight_scale_2, block.stored["w2_weight_scale_2"]
        )
        assert torch.equal(w.global_scales[:-1, :2], block.stored["w13_weight_scale_2"])
        assert torch.equal(w.global_scales[:-1, 2], block.stored["w2_weight_scale_2"])
        assert block.error() <= TOLERANCE
        assert STATE.get(block.mlp).choices[2] is None


def test_trtllm_gets_our_order_and_both_global_scales(tmp_path):
    interleave_scales_on_cpu()
    with rank(tmp_path, major=10) as r:
        block = Block(r)
        r.finish_loading(block.model)
        assert "no plan covers moe" in reason() and not block.adopted
        assert block.has_order(ours=True)
        kernel, stored = block.experts.quant_method.moe_kernel.fused_experts, block.stored
        gate, up = stored["w13_weight_scale_2"].T * stored["w13_input_scale"].max()
        # trtllm-gen computes silu(g1_alphas x gate's sum) x g1_scale_c x up's sum, then quantises.
        close = {"rtol": 1e-6, "atol": 0}
        torch.testing.assert_close(kernel.quant_config.g1_alphas, gate, **close)
        torch.testing.assert_close(kernel.g1_scale_c, up / stored["w2_input_scale"].max(), **close)
        assert receipt("gate_up_scales")["notes"] == {"corrected": True}


def test_experts_that_ranks_hold_whole_stay_stock_and_keep_both_scales(tmp_path):
    interleave_scales_on_cpu()

    def run(index, two):
        two |= {"enable_expert_parallel": True, "model": {"moe_intermediate_size": 256}}
        with rank(tmp_path, major=10, index=index, **two) as r:
            r.plan("moe", {1: QUICK})
            block = Block(r)
            r.finish_loading(block.model)
            kernel, stored = block.experts.quant_method.moe_kernel.fused_experts, block.stored
            up = stored["w13_weight_scale_2"][:, 1] * stored["w13_input_scale"].max()
            expected = up / stored["w2_input_scale"].max()
            torch.testing.assert_close(kernel.g1_scale_c, expected, rtol=1e-6, atol=0)
            # `all_reduce` and `draft_rows` take the block's output for a partial sum.
            return len(up), block.mlp.experts.moe_config.skip_final_all_reduce, reason()

    expected = (EXPERTS // 2, True, "--enable-expert-parallel is not supported")
    assert on_two_ranks(run) == (expected, expected)


def test_other_backends_get_ups_scale_in_down(tmp_path):
    with rank(tmp_path, **OWN_ORDER) as r:
        block = Block(r)
        r.finish_loading(block.model)
        gate, up = block.stored["w13_weight_scale_2"].T
        assert torch.equal(block.experts.w13_weight_scale_2, gate)
        found = block.experts.w13_weight_scale_2 * block.experts.w2_weight_scale_2
        torch.testing.assert_close(found, up * block.stored["w2_weight_scale_2"], rtol=1e-6, atol=0)


@pytest.mark.parametrize("skips", [True, False])
def test_the_kernel_gets_the_rows_that_vllm_would_skip(tmp_path, monkeypatch, skips):
    """With that variable off, vLLM's marks stay as graph capture left them."""
    monkeypatch.setenv("VLLM_MOE_SKIP_PADDING", str(int(skips)))
    monkeypatch.setattr(op, "moe_block", fp32_kernel)
    with rank(tmp_path, **OWN_ORDER) as r:
        r.plan("moe", {1: QUICK})
        block, marks = Block(r), torch.tensor([False, True, True])
        r.finish_loading(block.model)
        monkeypatch.setattr(op, "moe_block", lambda *arguments: arguments[3])
        with set_forward_context(None, r.config, 2, is_padding=marks):
            given = block.mlp(torch.zeros(2, HIDDEN))
    assert given.tolist() == [False, True] if skips else given is None


def broken_kernel(*_):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize(
    ("kernel", "rows", "expected"),
    [
        (zero_kernel, {1: QUICK}, "differs from FP32 by 1"),
        (broken_kernel, {1: QUICK}, "raised RuntimeError: no kernel image"),
        (fp32_kernel, {1: QUICK, 2: None}, "needs another layout"),
        (fp32_kernel, {1: None}, "the plan keeps stock: slower"),
    ],
)
def test_stock_gets_the_checkpoints_order_back(tmp_path, monkeypatch, kernel, rows, expected):
    monkeypatch.setattr(op, "moe_block", kernel)
    with rank(tmp_path, **OWN_ORDER) as r:
        r.plan("moe", rows)
        block = Block(r)
        r.finish_loading(block.model)
        assert expected in reason()
        assert not block.adopted and not receipt("moe")["chosen"]
        assert block.has_order(ours=False)
        assert block.experts.quant_method.moe_kernel is not None


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"enable_expert_parallel": True}, "--enable-expert-parallel"),
        ({"cpu_offload_gb": 1}, "--cpu-offload-gb"),
        ({"enable_return_routed_experts": True}, "--enable-return-routed-experts"),
        ({"model": {"n_routed_experts": EXPERTS // 2}}, "16 experts"),
        ({"model": {"n_group": 2}}, "routing"),
        ({"model": {"n_shared_experts": 2}}, "one shared expert"),
    ],
)
def test_what_is_not_covered_stays_stock(tmp_path, settings, expected):
    with rank(tmp_path, **OWN_ORDER, **settings) as r:
        r.plan("moe", {1: QUICK})
        block = Block(r)
        r.finish_loading(block.model)
        assert expected in reason()
        assert block.has_order(ours=False) and not block.adopted


def test_bf16_experts_stay_stock_and_are_counted(tmp_path):
    with rank(tmp_path, layout="lorbus", moe_backend="triton") as r:
        r.plan("moe", {1: QUICK})
        block = Block(r, DRAFT_LAYER - 1)  # of the target model, so it is never quantised
        r.finish_loading(block.model)
        assert not block.adopted and not receipt("moe")["chosen"]
        assert receipt("moe")["notes"] == {"bf16_blocks_in_ModuleDict": 1}
        assert torch.equal(block.experts.w13_weight, block.stored["w13_weight"])


def test_the_drafts_bf16_experts_are_quantised_for_small_batches(tmp_path):
    mtp = {"method": "mtp", "num_speculative_tokens": 1}
    with rank(
        tmp_path, moe_backend="triton", speculative_config=mtp, max_num_batched_tokens=2
    ) as r:
        r.plan("moe", {1: QUICK})
        block = Block(r, DRAFT_LAYER)
        r.finish_loading(block.model)
        assert receipt("draft_nvfp4")["notes"] == {"quantised_blocks": 1}
        # Three NVFP4 matrices in a row, each about 0.1 from BF16, beside an exact shared expert.
        assert 0.02 < block.error() < 0.17
        assert STATE.get(block.mlp).choices[257] is None
        assert torch.equal(block.experts.w13_weight, block.stored["w13_weight"])


def test_sm_100_leaves_large_batches_to_stock_whatever_the_plan(tmp_path, monkeypatch):
    monkeypatch.setattr(op, "moe_block", fp32_kernel)
    interleave_scales_on_cpu()
    with rank(tmp_path, major=10) as r:
        r.plan("moe", {1: QUICK})
        block = Block(r)
        r.finish_loading(block.model)
        choices = STATE.get(block.mlp).choices
        assert (choices[256], choices[257]) == (QUICK, None)


def test_stocks_nvfp4_shared_expert_keeps_both_scales(tmp_path):
    with rank(tmp_path, layout="mapika", **OWN_ORDER) as r:
        block = Block(r)
        linear = block.mlp.shared_experts.gate_up_proj
        scales = linear.weight_scale_2.data.clone()
        values, blocks = (
            part.data.unflatten(0, (2, -1)) for part in (linear.weight, linear.weight_scale)
        )
        weight = dequantise(values, blocks, scales).flatten(0, 1)
        r.finish_loading(block.model)
        # FP4 holds these inputs, so quantising them changes only their common size.
        x = torch.randn(1, HIDDEN).sign()
        found, expected = linear(x)[0].float(), x.float() @ weight.T
        gate, up = (
            float(f.norm() / e.norm())
            for f, e in zip(found.chunk(2, 1), expected.chunk(2, 1), strict=True)
        )
        assert scales.max() > 3 * scales.min()
        assert gate == pytest.approx(1, abs=0.07) and up == pytest.approx(gate, rel=0.01)
