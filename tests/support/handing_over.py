"""One warpgroup hands a reduced value to two others, through barriers that order every access."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

LINE = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
TILE = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
TURNS = gl.constexpr(25)


@gluon.jit
def give(box, full, empty):
    own = gl.allocate_shared_memory(gl.int32, [16, 64], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
    for turn in range(TURNS):
        own.store(gl.full([16, 64], turn, gl.int32, TILE))
        top = gl.max(gl.max(own.load(TILE), 1), 0)
        mbarrier.wait(empty, turn & 1 ^ 1)
        box.store(gl.full([1], top, gl.int32, LINE))
        mbarrier.arrive(full)


@gluon.jit
def take(box, full, empty, out):
    total = gl.zeros([1], gl.int32, LINE)
    for turn in range(TURNS):
        mbarrier.wait(full, turn & 1)
        total += box.load(LINE)
        mbarrier.arrive(empty)
    gl.store(out + 2 * gl.program_id(0) + gl.arange(0, 1, LINE), total)


@gluon.jit
def hand_over(out):
    box = gl.allocate_shared_memory(gl.int32, [1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    full = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(full, 1)
    mbarrier.init(empty, 2)
    gl.warp_specialize(
        [
            (give, (box, full, empty)),
            (take, (box, full, empty, out)),
            (take, (box, full, empty, out + 1)),
        ],
        [4, 4],
        [168, 168],
    )


if __name__ == "__main__":
    sums = torch.zeros(64, dtype=torch.int32, device="cuda")
    hand_over[(32,)](sums)
    assert sums.tolist() == [sum(range(TURNS.value))] * 64
    print("the sums are right")
