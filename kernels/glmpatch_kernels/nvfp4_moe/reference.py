"""The MoE block in plain FP32 torch."""

import torch

from glmpatch_kernels.nvfp4_moe.layout import TOP_K, MoeWeights, to_checkpoint_order

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def dequantize(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Bytes [..., K / 2] and [..., K / 16] in the checkpoint's order, to FP32 [..., K].

    The global scale is left out, so the result is exact in BF16 too.
    """
    table = torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=values.device)
    codes = torch.stack((values & 15, values >> 4), dim=-1).reshape(*scales.shape, 16)
    return (table[codes.int()] * scales.view(torch.float8_e4m3fn).float()[..., None]).flatten(-2)


def route(x: torch.Tensor, weights: MoeWeights) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """For x [T, H]: experts [T, 8], their weights [T, 8], and the eighth's lead over the ninth [T].

    With a lead near FP32's rounding, another order of sums may rightly choose the ninth.
    """
    scores = (x.double() @ weights.router.double().T).float().sigmoid()
    ranked, order = (scores + weights.router_bias).sort(dim=1, descending=True, stable=True)
    chosen = scores.gather(1, order[:, :TOP_K])
    routing_weights = chosen / (chosen.sum(1, keepdim=True) + 1e-20) * weights.routed_scale
    return order[:, :TOP_K], routing_weights, ranked[:, TOP_K - 1] - ranked[:, TOP_K]


def _expert(
    x: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor, global_scales: torch.Tensor
) -> torch.Tensor:
    gate, up = (x @ gate_up.T).chunk(2, dim=1)
    intermediate = torch.nn.functional.silu(gate * global_scales[0]) * up * global_scales[1]
    return intermediate @ down.T * global_scales[2]


def moe_block(x: torch.Tensor, weights: MoeWeights) -> torch.Tensor:
    """x [T, H] to the block's un-reduced output, FP32 [T, H]."""
    x = x.float()
    experts, routing_weights, _ = route(x, weights)
    scales = weights.global_scales
    out = _expert(x, weights.shared_gate_up.float(), weights.shared_down.float(), scales[-1])
    for expert in experts.unique().tolist():
        one = slice(expert, expert + 1)
        gate_up = to_checkpoint_order(weights.gate_up[one], weights.gate_up_scales[one], gated=True)
        down = to_checkpoint_order(weights.down[one], weights.down_scales[one], gated=False)
        tokens, places = (experts == expert).nonzero(as_tuple=True)
        y = _expert(x[tokens], dequantize(*gate_up)[0], dequantize(*down)[0], scales[expert])
        out[tokens] += y * routing_weights[tokens, places, None]
    return out


def settled_rows(x: torch.Tensor, weights: MoeWeights) -> torch.Tensor:
    """bool [T]: the tokens whose experts do not depend on the order of the router's sums."""
    return route(x, weights)[2] > 1e-5
