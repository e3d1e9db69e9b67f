"""One rank's MoE block as the kernels read it: experts in the order of trtllm-gen.

That order moves whole rows within groups of 32, so bytes along K keep the checkpoint's order. Block
scales follow their rows and are then stored in tiles of 128 rows by 4 columns.
"""

from dataclasses import dataclass, field

import torch

from glmpatch_kernels.arguments import require_tensor

WIDTH = 256
"""Channels of one expert on one rank: GLM-5.2 at TP=8."""
TOP_K = 8


@dataclass(frozen=True)
class MoeWeights:
    """E experts at hidden size H. NVFP4 tensors are bytes, as `to_stored_order` leaves them."""

    router: torch.Tensor  # BF16 [E, H]
    router_bias: torch.Tensor  # FP32 [E]
    routed_scale: float
    gate_up: torch.Tensor  # [E, 2 WIDTH, H / 2]
    gate_up_scales: torch.Tensor  # [E, 2 WIDTH, H / 16]
    down: torch.Tensor  # [E, H, WIDTH / 2]
    down_scales: torch.Tensor  # [E, H, WIDTH / 16]
    shared_gate_up: torch.Tensor  # BF16 [2 WIDTH, H], gate rows first
    shared_down: torch.Tensor  # BF16 [H, WIDTH]
    global_scales: torch.Tensor  # FP32 [E + 1, 3]: gate, up, down; the shared expert's come last
    # Counts the router's finished blocks, and is zero between calls.
    _arrivals: torch.Tensor = field(init=False, repr=False)

    def __post_init__(self) -> None:
        experts, hidden = self.router.shape
        if reason := unsupported_shape(experts, hidden, self.shared_down.shape[1], TOP_K):
            raise ValueError(reason)
        for name, dtype, shape in (
            ("router", torch.bfloat16, (experts, hidden)),
            ("router_bias", torch.float32, (experts,)),
            ("gate_up", torch.uint8, (experts, 2 * WIDTH, hidden // 2)),
            ("gate_up_scales", torch.uint8, (experts, 2 * WIDTH, hidden // 16)),
            ("down", torch.uint8, (experts, hidden, WIDTH // 2)),
            ("down_scales", torch.uint8, (experts, hidden, WIDTH // 16)),
            ("shared_gate_up", torch.bfloat16, (2 * WIDTH, hidden)),
            ("shared_down", torch.bfloat16, (hidden, WIDTH)),
            ("global_scales", torch.float32, (experts + 1, 3)),
        ):
            require_tensor(name, getattr(self, name), dtype, shape)
        object.__setattr__(self, "_arrivals", self.router.new_zeros(1, dtype=torch.int32))


def unsupported_shape(experts: int, hidden: int, width: int, top_k: int) -> str | None:
    """Why the kernels cannot run a block of this shape, if they cannot."""
    if (width, top_k) != (WIDTH, TOP_K):
        return f"top {top_k} of experts {width} wide; only top {TOP_K} at width {WIDTH} is covered"
    if experts not in (32, 64, 128, 256):
        return f"{experts} experts; only 32, 64, 128 and 256 are covered"
    if hidden % 2048 or not 0 < hidden <= 16384:
        return f"hidden size {hidden} is not a multiple of 2,048 up to 16,384"
    return None


def _source_rows(rows: int, gated: bool, device: torch.device) -> torch.Tensor:
    """For each stored row, its row in the checkpoint (where gate's rows come before up's)."""
    stored = torch.arange(rows, device=device)
    shuffled = stored // 32 * 32 + stored % 8 * 4 + stored % 32 // 8
    # Gated matrices alternate up and gate rows before the shuffle.
    return shuffled // 2 + (1 - shuffled % 2) * (rows // 2) if gated else shuffled


def to_stored_order(
    values: torch.Tensor, scales: torch.Tensor, *, gated: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Bytes [E, rows, K / 2] and [E, rows, K / 16], from the checkpoint's order to ours."""
    order = _source_rows(values.shape[1], gated, values.device)
    tiles = scales[:, order].reshape(-1, 4, 32, scales.shape[2] // 4, 4)
    return values[:, order], tiles.transpose(1, 3).reshape(scales.shape)


def to_checkpoint_order(
    values: torch.Tensor, scales: torch.Tensor, *, gated: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The inverse of `to_stored_order`."""
    order = _source_rows(values.shape[1], gated, values.device).argsort()
    tiles = scales.reshape(-1, scales.shape[2] // 4, 32, 4, 4)
    return values[:, order], tiles.transpose(1, 3).reshape(scales.shape)[:, order]
