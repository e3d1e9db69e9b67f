"""Seeded weights and inputs for checks and benchmarks."""

from collections.abc import Iterator

import torch

from glmpatch_kernels.checking import worst_row_error
from glmpatch_kernels.nvfp4_moe import reference
from glmpatch_kernels.nvfp4_moe.config import MoeConfig
from glmpatch_kernels.nvfp4_moe.layout import WIDTH, MoeWeights
from glmpatch_kernels.nvfp4_moe.op import moe_block
from glmpatch_kernels.toolchain import has_native_fp4


def random_weights(experts: int, hidden: int, device: str, seed: int = 0) -> MoeWeights:
    """Every FP4 code, distinct global scales, and a router bias near the real one's 7."""
    generator = None if device == "meta" else torch.Generator(device).manual_seed(seed)

    def integers(low: int, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(
            low, high, shape, dtype=torch.uint8, device=device, generator=generator
        )

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device, generator=generator)

    def matrix(rows: int, columns: int) -> torch.Tensor:
        return (normal(rows, columns) * columns**-0.5).bfloat16()

    # FP4 codes times these block scales have a root mean square near 600.
    global_scales = (normal(experts + 1, 3) * 0.3).exp()
    global_scales[:-1, :2] /= 600 * hidden**0.5
    global_scales[:-1, 2] /= 600 * WIDTH**0.5
    return MoeWeights(
        router=matrix(experts, hidden),
        router_bias=7 + normal(experts) * 0.003,
        routed_scale=2.5,
        gate_up=integers(0, 256, experts, 2 * WIDTH, hidden // 2),
        gate_up_scales=integers(0x68, 0x7F, experts, 2 * WIDTH, hidden // 16),
        down=integers(0, 256, experts, hidden, WIDTH // 2),
        down_scales=integers(0x68, 0x7F, experts, hidden, WIDTH // 16),
        shared_gate_up=matrix(2 * WIDTH, hidden),
        shared_down=matrix(hidden, WIDTH),
        global_scales=global_scales,
    )


def rehearse(tokens: int, config: MoeConfig, experts: int = 256, hidden: int = 6144) -> None:
    """Call the op on meta tensors, which inside `compile_only` compiles its kernels."""
    x = torch.empty(tokens, hidden, dtype=torch.bfloat16, device="meta")
    moe_block(x, random_weights(experts, hidden, "meta"), config)


def dump_cute_gate_up(arch: int, config: MoeConfig, folder: str, hidden: int = 6144) -> None:
    """Leave the CuTe kernel's cubin in `folder`, since `compile_only` yields only Triton's."""
    from glmpatch_kernels.nvfp4_moe._cute import compile_gate_up  # takes seconds

    shape = {"rows": config.up_rows, "warps": config.up_warps, "stages": config.up_stages}
    options = f"--keep-cubin --dump-dir {folder}"
    compile_gate_up(arch, hidden, has_native_fp4(arch), **shape, options=options)


def dump_cute_down(
    arch: int, tokens: int, config: MoeConfig, folder: str, hidden: int = 6144
) -> None:
    """As `dump_cute_gate_up`."""
    from glmpatch_kernels.nvfp4_moe._cute_down import compile_down  # takes seconds

    shape = max(8, tokens), config.down_warps
    compile_down(arch, hidden, has_native_fp4(arch), *shape, f"--keep-cubin --dump-dir {folder}")


def self_check() -> Iterator[tuple[str, float]]:
    """Errors against FP32, at sizes that the interpreter runs in seconds."""
    weights, x = random_weights(32, 2048, "cpu"), torch.randn(2, 2048).bfloat16()
    out = moe_block(x, weights, MoeConfig(up_rows=128, up_chunk=256, down_tiles=4))
    yield "NVFP4 MoE block", worst_row_error(out, reference.moe_block(x, weights))
