import re
import subprocess
from unittest import mock

import pytest
import torch
import triton
from cutlass import cute

from glmpatch_kernels.checking import TOLERANCE, worst_row_error
from glmpatch_kernels.nvfp4_moe import _cute_cache
from glmpatch_kernels.nvfp4_moe._cute import compile_gate_up, launch_gate_up
from glmpatch_kernels.nvfp4_moe._cute_down import compile_down
from glmpatch_kernels.nvfp4_moe._cute_push import Pusher
from glmpatch_kernels.nvfp4_moe._routing import Table
from glmpatch_kernels.nvfp4_moe.cases import random_weights
from glmpatch_kernels.nvfp4_moe.layout import TOP_K, WIDTH, to_checkpoint_order
from glmpatch_kernels.nvfp4_moe.reference import dequantize
from support.devices import captured, gpu_only, is_hopper

HIDDEN = 6144
shapes = pytest.mark.parametrize(
    ("rows", "warps", "stages"), [(32, 4, 2), (32, 8, 3), (64, 4, 2), (16, 16, 3)]
)


def sass_with_no_spills(folder, arch, compile_kernel, **shape):
    compile_kernel(arch, HIDDEN, arch == 100, **shape, options=f"--keep-cubin --dump-dir {folder}")
    (cubin,) = folder.glob("*.cubin")
    dump = subprocess.check_output(
        [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin], text=True
    )
    assert re.search(r"STACK:0 SHARED:\d+ LOCAL:0 ", dump)
    assert ("BF16.E2M1" in dump) == (arch == 100)
    return dump


@pytest.mark.parametrize(("tokens", "warps"), [(8, 12), (32, 16), (96, 12), (128, 8)])
@pytest.mark.parametrize("arch", [90, 100])
def test_down_compiles(tmp_path, arch, tokens, warps):
    shape = {"tokens": tokens, "warps": warps}
    before, after = sass_with_no_spills(tmp_path, arch, compile_down, **shape).split("ACQBULK")
    # Its stage fills with weights before the wait, and it writes only after it.
    assert before.count("LDGSTS.E.BYPASS.LTC256B") == 12
    assert not re.search(r"\bSTG", before) and re.search(r"\bSTG", after)


@pytest.mark.parametrize("arch", [90, 100])
def test_down_pushes_to_every_rank_and_only_after_its_wait(tmp_path, arch):
    shape = {"tokens": 32, "warps": 12, "pusher": Pusher(8, 2**18, 2**21, False)}
    before, after = sass_with_no_spills(tmp_path, arch, compile_down, **shape).split("ACQBULK")
    assert not re.search(r"\bSTG", before) and after.count("STG.E.STRONG.SYS") == 8


@pytest.mark.parametrize(
    ("hidden", "warps", "tokens", "reason"),
    [
        (2048, 8, 8, "cannot cover 2048"),
        (HIDDEN, 4, 8, "warps must be"),
        (HIDDEN, 12, 128, "bytes of shared memory"),
    ],
)
def test_down_refuses_shapes_that_cannot_run(hidden, warps, tokens, reason):
    with pytest.raises(ValueError, match=reason):
        compile_down(90, hidden, False, tokens, warps)


@shapes
@pytest.mark.parametrize("arch", [90, 100])
def test_gate_up_compiles(tmp_path, arch, rows, warps, stages):
    shape = {"rows": rows, "warps": warps, "stages": stages}
    dump = sass_with_no_spills(tmp_path, arch, compile_gate_up, **shape)
    # After the wait, the table's three loads leave together, before the first exit.
    assert re.findall(r"ACQBULK|LDG|\bEXIT", dump)[:5] == ["ACQBULK", "LDG", "LDG", "LDG", "EXIT"]


@pytest.mark.parametrize(
    ("rows", "warps", "stages", "reason"),
    [
        (48, 4, 2, "rows must be"),
        (32, 5, 2, "5 warps cannot split"),
        (32, 0, 2, "0 warps cannot split"),
        (32, 4, 1, "stages must be"),
        (64, 16, 3, "bytes of shared memory"),
    ],
)
def test_refuses_shapes_that_cannot_run(rows, warps, stages, reason):
    with pytest.raises(ValueError, match=reason):
        compile_gate_up(90, HIDDEN, False, rows=rows, warps=warps, stages=stages)


def test_a_kernel_is_compiled_once_for_each_shape_chip_and_toolchain(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    compiling = mock.Mock(wraps=cute.compile)
    monkeypatch.setattr(cute, "compile", compiling)

    def compiles(arch=90, stages=2):
        compiling.reset_mock()
        kernel = compile_gate_up.__wrapped__(arch, 2048, False, rows=16, warps=4, stages=stages)
        with pytest.raises(ValueError, match=r"Mismatched.*x: Tensor\(\[n0, 2048\], bfloat16"):
            kernel(*[torch.zeros(1)] * 9)
        return compiling.called

    assert [compiles(), compiles(), compiles(stages=3), compiles(100)] == [True, False, True, True]
    assert not compiles(stages=3)
    monkeypatch.setattr(_cute_cache, "_compiled_with", lambda: "another release")
    assert compiles()


def pair_order(x):
    return x.reshape(-1, 2, 4).transpose(1, 2).reshape(x.shape) if is_hopper() else x


def expected_slots(x, weights, expert, pairs, routing_weights):
    one = slice(expert, expert + 1)
    stored = weights.gate_up[one], weights.gate_up_scales[one]
    matrix = dequantize(*to_checkpoint_order(*stored, gated=True))[0]
    gate, up = (x[pairs // TOP_K].float() @ matrix.T).chunk(2, dim=1)
    scales = weights.global_scales[expert]
    # The last factor makes up for w2's weights, which are expanded 256 times too small.
    y = torch.nn.functional.silu(gate * scales[0]) * up * scales[1] * scales[2] * 256
    return pair_order(
        torch.where(pairs[:, None] >= 0, y * routing_weights[:, None], 0).nan_to_num(0)
    )


@shapes
@gpu_only
@pytest.mark.gpu
def test_a_graph_matches_fp32(rows, warps, stages):
    """A full item with a token of NaN, a part-empty item, and junk past the table's end."""
    weights = random_weights(32, HIDDEN, "cuda")
    pairs = [[9, 2, 85, 31, 39, 47, 56, 77], [23, 44, 64, *[-1] * 5], [2**30] * 8]
    integers = ([2], [31, 7, 2**30], pairs)
    table = Table(
        *(torch.tensor(part, dtype=torch.int32, device="cuda") for part in integers),
        routing_weights=torch.rand(3, 8, device="cuda"),
    )
    reordered = torch.zeros(11, HIDDEN, dtype=torch.bfloat16, device="cuda")
    intermediate = reordered.new_full((3, 8, WIDTH), torch.nan)
    arguments = reordered, weights, table, intermediate, not is_hopper()
    graph, _ = captured(lambda: launch_gate_up(*arguments, rows=rows, warps=warps, stages=stages))
    x = torch.randn_like(reordered)
    x[10] = torch.nan
    reordered.copy_(pair_order(x))
    graph.replay()
    for item, expert in enumerate([31, 7]):
        expected = expected_slots(
            x, weights, expert, table.pairs[item], table.routing_weights[item]
        )
        assert worst_row_error(intermediate[item], expected) < TOLERANCE
    assert intermediate[2].isnan().all()
