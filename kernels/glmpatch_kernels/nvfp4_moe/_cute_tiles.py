"""What the CuTe DSL kernels share.

Loads in flight wait in shared memory and cost no registers. Each warp has its own stages,
filled by cp.async, so the warps of a block meet only to add their sums. Lane (g, t) =
(lane // 4, lane % 4) multiplies rows g and g + 8 of each 16-row tile, and slot g, over 32 of a
chunk's 128 values of K.
"""

from cutlass import Int32, cute
from cutlass.cute.runtime import make_fake_compact_tensor

from glmpatch_kernels.nvfp4_moe._cute_ptx import copy_async, expand_scales, expand_word, mma

CHUNK = 128
LINE = 32 * 16  # bytes that a warp moves with one instruction
# Inputs are written along lines and read across them: the padding spreads both over all banks.
_INPUT_LINE = LINE + 16
INPUT_BYTES = 4 * LINE + 128
_SHARED_LIMIT = 227 * 1024


def fake(dtype, *shape, align=16):
    """Stands for a contiguous tensor while compiling."""
    order = tuple(reversed(range(len(shape))))
    return make_fake_compact_tensor(dtype, shape, stride_order=order, assumed_align=align)


def require_room(size, what):
    if size > _SHARED_LIMIT:
        raise ValueError(f"{what} need {size} bytes of shared memory; a block has {_SHARED_LIMIT}")


def shared(address, dtype, count):
    """`count` values at a shared address that is a multiple of their size."""
    size = dtype.width // 8 * count
    pointer = cute.make_ptr(dtype, address, cute.AddressSpace.smem, assumed_align=size)
    return cute.make_tensor(pointer, count)


def copy_inputs(address, source, lane):
    """Start copying a chunk of each slot."""
    for line in range(4):
        copy_async(address + lane * 16 + line * _INPUT_LINE, source + line * 64, 16)


def read_inputs(address, lane):
    """This lane's 32 values, as four times four words."""
    mine = address + lane % 4 * _INPUT_LINE + lane // 4 * 64
    return [shared(mine + i * 16, Int32, 4).load() for i in range(4)]


def add_tile(total, words, scales, inputs, lane, native):
    """`total` plus a tile's product. `words` and `scales` are those of rows g and g + 8."""
    factors = [expand_scales(half >> lane % 2 * 16, native) for half in scales]
    for word in range(4):
        upper, lower = (
            expand_word(words[half][word], factors[half][word // 2], native) for half in range(2)
        )
        # A dot product is the same in any order of K that both sides share.
        for i in (0, 2):
            left = upper[i], lower[i], upper[i + 1], lower[i + 1]
            total = mma(left, (inputs[word][i], inputs[word][i + 1]), total)
    return total
