"""The kernels compile for both chips with no GPU, into code that keeps its order of steps."""

import re
import subprocess
import sys
from functools import partial

import pytest
import torch
import triton

from glmpatch_kernels.all_heads import cases as all_heads
from glmpatch_kernels.all_heads.config import AllHeadsConfig
from glmpatch_kernels.exchange import cases as exchange
from glmpatch_kernels.exchange.config import AllReduceConfig, RowsConfig
from glmpatch_kernels.fused_q import cases as fused_q
from glmpatch_kernels.fused_q.config import FusedQConfig
from glmpatch_kernels.indexer import cases as indexer
from glmpatch_kernels.indexer.config import IndexerConfig
from glmpatch_kernels.launching import compile_only
from glmpatch_kernels.nvfp4_moe import cases as moe
from glmpatch_kernels.nvfp4_moe.config import MoeConfig, candidates
from glmpatch_kernels.projection import cases as projection
from glmpatch_kernels.projection.config import GemmConfig, gemm_candidates
from glmpatch_kernels.projection.op import linear
from glmpatch_kernels.prompt_attention import cases as prompt
from glmpatch_kernels.prompt_attention.config import PromptConfig
from glmpatch_kernels.sparse_mla import cases as mla
from glmpatch_kernels.sparse_mla.config import SparseMlaConfig
from support.devices import kernel_names

MAX_SHARED_BYTES = 227 * 1024


def rehearsals(arch):
    blackwell = arch == 100
    row, query = (576, torch.float8_e4m3fn) if blackwell else (656, torch.bfloat16)
    return [
        partial(moe.rehearse, 1, MoeConfig(lone_token=True, prefetch_down=True, down_tiles=3)),
        partial(moe.rehearse, 6, MoeConfig()),
        partial(moe.rehearse, 6, MoeConfig(router_fused=False)),
        partial(moe.rehearse, 256, MoeConfig(32, wgmma=arch == 90, router_tokens=64)),
        *([] if blackwell else [partial(moe.rehearse, 8192, candidates(8192, arch)[0])]),
        partial(mla.rehearse, 6, SparseMlaConfig(), row, query),
        *([] if blackwell else [partial(all_heads.rehearse, AllHeadsConfig())]),
        partial(indexer.rehearse, IndexerConfig(), 2048, blackwell),
        partial(exchange.rehearse_all_reduce, AllReduceConfig(), 8, 24, 6144),
        partial(exchange.rehearse_rows, RowsConfig(), 8, 32, 9216),
        partial(fused_q.rehearse, FusedQConfig()),
        partial(prompt.rehearse, PromptConfig(), row, blackwell),
        partial(projection.rehearse_queries, 6, GemmConfig(), 6144, row, blackwell),
        partial(projection.rehearse_linear, 6, GemmConfig(depth=4, blocks=132), 6144, 2048),
    ]


def stack_bytes(kernel, folder):
    (path := folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path])
    return int(re.search(rb"STACK:(\d+)", usage)[1])


@pytest.mark.parametrize("arch", [90, 100])
def test_every_kernel_compiles(arch, tmp_path):
    with compile_only(arch) as kernels:
        for rehearse in rehearsals(arch):
            rehearse()
    assert {kernel.name for kernel in kernels} == kernel_names(arch == 90)
    for kernel in kernels:
        assert kernel.metadata.shared <= MAX_SHARED_BYTES, kernel.name
        assert stack_bytes(kernel, tmp_path) <= 64, f"{kernel.name} spills registers"
        # Without the wait, a dependent launch would race with the kernel before it.
        assert "griddepcontrol.wait" in kernel.asm["ptx"], kernel.name
        if kernel.name.startswith(("gate_up_", "down_")):
            assert ("cvt.rn.bf16x2.e2m1x2" in kernel.asm["ptx"]) == (arch == 100)


@pytest.mark.parametrize("tokens", [256, 1024, 8192])
def test_the_persistent_gemms_do_not_wait_for_every_mma(tokens):
    """Short of registers, ptxas does so with no more than a note."""
    with compile_only(90) as kernels:
        moe.rehearse(tokens, candidates(tokens, 90)[0])
    gate_up, down = (kernel for kernel in kernels if kernel.name.endswith("_tiles"))
    for kernel in (gate_up, down):
        assert kernel.metadata.shared <= MAX_SHARED_BYTES
        assert kernel.asm["sass"].count("WARPGROUP.ARRIVE") * 4 == kernel.asm["sass"].count("HGMMA")


@pytest.mark.parametrize("arch", [90, 100])
def test_the_caches_are_flushed_before_the_next_kernel_may_start(arch):
    """Stock's attention may read them before it waits."""
    with compile_only(arch) as kernels:
        rehearsals(arch)[-2]()
    without_indexer, with_indexer = (k for k in kernels if k.name == "norm_rope_absorb")
    for kernel, caches in ((without_indexer, 1), (with_indexer, 2)):
        steps = re.findall(r"tt\.store|fence\.acq_rel\.gpu|launch_dependents", kernel.asm["ttir"])
        order = "".join(step[0] for step in steps)
        # Absorbing; each cache; after the first, the query's RoPE; the indexer's query.
        assert re.fullmatch("lt" + "t+flt" + "t+flltt" * (caches - 1), order), order


def test_warpgroups_signal_only_what_all_their_warps_have_done():
    """One thread arrives for a warpgroup, and relies on the barrier that Triton puts before it."""
    with compile_only(90) as kernels:
        all_heads.rehearse(AllHeadsConfig())
    letters = {
        "bar.sync": "b",
        "st.shared": "s",
        "stmatrix": "s",
        "fence.proxy.async": "f",
        "mbarrier.arrive": "a",
        "wgmma.mma_async": "m",
    }
    order = "".join(letters[each] for each in re.findall("|".join(letters), kernels[0].asm["ptx"]))
    # The weights, and each half's first tiles and later ones.
    assert order.count("a") == order.count("ba") and order.count("sfba") == 5, order
    assert not re.search("m[^ba]*s", order), order


def test_all_heads_ask_for_the_query_while_they_look_up_their_keys():
    """A bulk prefetch would not do: ptxas moves it behind those loads, and their two latencies."""
    with compile_only(90) as kernels:
        all_heads.rehearse(AllHeadsConfig())
    steps = re.findall(r"CCTL\.E\.PF2|LDG\.E\S*", kernels[0].asm["sass"])
    assert steps[:5] == ["CCTL.E.PF2"] * 5 and steps.count("LDG.E.128") >= 36, steps


def test_selection_loads_sort_keys_as_vectors():
    with compile_only(90) as kernels:
        indexer.rehearse(IndexerConfig(), 2048, False)
    for kernel in kernels[1::2]:
        assert not re.search(r"ld\.global\.b32", kernel.asm["ptx"])


def test_a_lone_pass_leaves_room_for_selection_and_stores_nothing_before_it_waits():
    with compile_only(90) as kernels:
        indexer.rehearse(IndexerConfig(), 2048, False)
    score, select = kernels[-2:]
    threads = [32 * kernel.metadata.num_warps for kernel in (score, select)]
    assert 2 * threads[0] * score.metadata.maxnreg + threads[1] * select.metadata.maxnreg <= 2**16
    assert "st.global" not in score.asm["ptx"].split("griddepcontrol.wait")[0]


@pytest.mark.parametrize("arch", [90, 100])
@pytest.mark.parametrize("tokens", [4, 32])
def test_qkv_a_loads_all_its_weights_before_it_waits(arch, tokens, tmp_path):
    """And none of x. The assembler is free to move a load towards its use."""
    with compile_only(arch) as kernels:
        projection.rehearse_queries(tokens, gemm_candidates(tokens)[0], 6144, 656, False)
    assert [stack_bytes(kernel, tmp_path) for kernel in kernels[:2]] == [0, 0]
    before = kernels[0].asm["sass"].split("ACQBULK")[0]
    assert len(re.findall(r"LDG(?:STS)?\.E\S*\.128", before)) * 16 * 256 == 24 * 6144 * 2


def test_no_load_of_a_query_waits_behind_a_store():
    with compile_only(90) as kernels:
        fused_q.rehearse(FusedQConfig())
    for kernel in kernels:
        assert "ld.global" not in kernel.asm["ptx"].split("st.global", 1)[1], kernel.name


@pytest.mark.parametrize("arch", [90, 100])
@pytest.mark.parametrize("early", [True, False])
def test_an_exchange_sends_after_its_producer_and_waits_with_a_bound(arch, early):
    with compile_only(arch) as kernels:
        exchange.rehearse_all_reduce(AllReduceConfig(release_early=early), 8, 24, 6144)
    letters = {
        "griddepcontrol.wait": "w",
        "launch_dependents": "l",
        "st.relaxed.sys.global.v4": "s",
        "ld.volatile.global.v4": "p",
        "trap;": "t",
    }
    found = re.findall("|".join(letters), kernels[0].asm["ptx"])
    order = "".join(letters[each] for each in found)
    assert re.fullmatch("wls+[pt]+" if early else "ws+[pt]+l", order) and "t" in order, order


@pytest.mark.parametrize("arch", [90, 100])
@pytest.mark.parametrize("tokens", [1, 8])
def test_every_staged_gemm_can_push(arch, tokens, tmp_path):
    x, weight = (projection.random_matrix(rows, 2048, "meta") for rows in (tokens, 6144))
    with compile_only(arch) as kernels:
        for config in (each for each in gemm_candidates(tokens) if each.blocks):
            linear(x, weight, config, exchange.mirror(8, 24, 2 * 6144, "meta").outbox)
    assert kernels
    for kernel in kernels:
        before, after = kernel.asm["ptx"].split("griddepcontrol.wait")
        assert "st.relaxed.sys" not in before and "st.relaxed.sys" in after
        assert stack_bytes(kernel, tmp_path) <= 64


def test_a_new_kernel_package_joins_the_self_check(tmp_path):
    for name, error in (("right", 0.001), ("wrong", 0.5)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").touch()
        (tmp_path / name / "cases.py").write_text(f"def self_check(): yield '{name}', {error}")
    code = (
        "import sys, glmpatch_kernels as k, glmpatch_kernels.selfcheck as s;"
        "k.__path__[:] = sys.argv[1:]; sys.exit(s.main())"
    )
    result = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert result.stdout.split()[-6:] == ["right", "0.00100", "ok", "wrong", "0.50000", "WRONG"]
    assert result.returncode == 1
