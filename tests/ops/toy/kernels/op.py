import torch
import triton
import triton.language as tl

from glmpatch_kernels._device import wait_for_inputs
from glmpatch_kernels.launching import launch


@triton.jit
def _copy(x, out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs()
    tl.store(out + at, tl.load(x + at))


def copy(x, config):
    out = torch.empty_like(x)
    launch(_copy, (x.numel() // config.block,), x, out, warps=1, BLOCK=config.block)
    return out
