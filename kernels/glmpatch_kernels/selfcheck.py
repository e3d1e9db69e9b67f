"""`python -m glmpatch_kernels.selfcheck`: each op in Triton's interpreter, against FP32 torch."""

import os
import sys
import warnings

# Triton reads this when a kernel is defined.
os.environ["TRITON_INTERPRET"] = "1"

import torch

from glmpatch_kernels.checking import TOLERANCE, worst_row_error


def _moe() -> float:
    from glmpatch_kernels.nvfp4_moe import cases, config, op, reference

    weights, x = cases.random_weights(32, 2048, "cpu"), torch.randn(2, 2048).bfloat16()
    out = op.moe_block(x, weights, config.MoeConfig(up_rows=128, up_chunk=256, down_tiles=4))
    return worst_row_error(out, reference.moe_block(x, weights))


def _sparse_mla(row: int) -> float:
    from glmpatch_kernels.sparse_mla import cases, config, op, reference

    keys, w_uv = cases.random_keys(2, 1000, 512, row, "cpu"), cases.random_w_uv("cpu")
    arguments = (*cases.random_query(2, torch.bfloat16, "cpu"), keys, w_uv, 1 / 16)
    out = w_uv.new_empty(2, 2048)
    op.attend(*arguments, out, config.SparseMlaConfig(merge_rows=128))
    return worst_row_error(out, reference.attend(*arguments))


def _indexer() -> float:
    from glmpatch_kernels.indexer import cases, config, op, reference

    keys, query = cases.random_keys([50, 3000], False, "cpu"), cases.random_query(2, "cpu")
    out = torch.empty(2, 64, dtype=torch.int32)
    op.select(*query, keys, out, config.IndexerConfig(blocks=2))
    return reference.error(*query, keys, out)


def _projections() -> float:
    from glmpatch_kernels.projection import cases, config, op, reference

    x, positions = torch.randn(2, 2048).bfloat16(), torch.tensor([3, 200])
    weights = cases.random_weights(2048, "cpu", indexer=True, blackwell=False)
    slots = cases.empty_slots(2, 656, "cpu"), cases.empty_slots(2, cases.INDEX_ROW, "cpu")
    selection, tiles = torch.empty(2, 64, dtype=torch.int32), config.QueryConfig(32, b_rows=128)
    queries = op.prepare_attention(x, positions, weights, *slots, selection, tiles)
    return reference.error(x, positions, weights, *slots, queries)


def main() -> int:
    warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, about lanes that are masked out
    torch.manual_seed(0)
    failed = False
    print(f"{'kernel':28} error against FP32 (limit {TOLERANCE})")
    for name, check in (
        ("NVFP4 MoE block", _moe),
        ("sparse MLA, 656-byte rows", lambda: _sparse_mla(656)),
        ("sparse MLA, 576-byte rows", lambda: _sparse_mla(576)),
        ("indexer", _indexer),
        ("projections", _projections),
    ):
        error = check()
        failed |= not error <= TOLERANCE
        print(f"{name:28} {error:.5f}  {'ok' if error <= TOLERANCE else 'WRONG'}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
