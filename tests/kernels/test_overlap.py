import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait, globaltimer

from glmpatch_kernels.launching import launch
from glmpatch_kernels.overlap import beside_previous_kernel
from support.devices import MARKS, captured, gpu_only

pytestmark = [*MARKS, gpu_only]
LONG_NS = 2_000_000


@triton.jit
def stamp(times, wait_ns):
    """Notes when it began, passed its wait and ended. It releases no dependent."""
    began = globaltimer()
    gdc_wait()
    passed = globaltimer()
    while globaltimer() < passed + wait_ns:
        pass
    tl.store(times, began)
    tl.store(times + 1, passed)
    tl.store(times + 2, globaltimer())


def run(times, wait_ns=LONG_NS):
    launch(stamp, (1,), times, wait_ns, warps=1)


def test_a_kernel_begins_beside_the_previous_one_alone_and_still_waits_for_it():
    times = torch.zeros(3, 4, dtype=torch.int64, device="cuda")

    def step():
        run(times[0])
        for each in times[1:]:
            with beside_previous_kernel():
                run(each)

    captured(step)[0].replay()
    (_, _, first_ended), (_, _, previous_ended), (began, passed, _) = times[:, :3].tolist()
    assert first_ended <= began < previous_ended <= passed


@pytest.mark.parametrize("before", ["nothing", "a copy", "a join", "another stream"])
def test_other_places_in_a_graph_keep_their_order(before):
    times, side = torch.zeros(3, 4, dtype=torch.int64, device="cuda"), torch.cuda.Stream()

    def step():
        if before == "a copy":
            run(times[0])
            times[1].copy_(times[0])
        if before in ("a join", "another stream"):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                run(times[0])
            if before == "a join":
                run(times[1], 0)
            torch.cuda.current_stream().wait_stream(side)
        with beside_previous_kernel():
            run(times[2], 0)

    graph, _ = captured(step)
    times.zero_()
    graph.replay()
    assert times[2, 1] >= max(times[:2, 2].max(), 1)
