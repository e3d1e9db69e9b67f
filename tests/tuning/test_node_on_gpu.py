"""The node trial on vLLM's real layers, with two ranks of about 40 GiB on one GPU.

Their times are those of time slices, so only its checks are judged.
"""

import json
import os
import sys

import pytest

from glmpatch.ops import OPS
from glmpatch.plan.shape import GLM_5_2_RANK
from glmpatch.plan.store import plan_paths
from glmpatch.tuning import tuner
from glmpatch.tuning.case import first_gpu
from glmpatch_kernels.checking import TOLERANCE
from support import gpu_serving, shared_gpu

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(os.geteuid() != 0, reason="each rank's own /dev/shm needs root"),
]
TOKENS = [24, 64, 3072]


def test_every_exchange_is_checked_and_timed(tmp_path, tmp_path_factory, monkeypatch):
    gpu, ops = first_gpu(), [op for op in OPS if OPS[op].exchanges]
    log = gpu_serving.output_folder(tmp_path_factory, "node") / "journal"
    log.unlink(missing_ok=True)
    monkeypatch.setattr(sys, "executable", shared_gpu.posing_python(tmp_path))
    monkeypatch.setattr(tuner, "_OPENER", shared_gpu.OPENER)
    monkeypatch.setattr(tuner, "node_obstacle", lambda _ranks: None)
    case = gpu.name, GLM_5_2_RANK, gpu.default_cache_format, ops
    paths = [tmp_path / "plan.json", *plan_paths()]
    stock_errors, search = {}, tuner._search

    def after_stocks_attention(job, op, pool, *rest):
        if op == "split":
            stock_errors.update({tokens: pool.call(op, "error", tokens, None) for tokens in TOKENS})
        return search(job, op, pool, *rest)

    monkeypatch.setattr(tuner, "_search", after_stocks_attention)
    entries = tuner.tune(tuner.Job(*case, paths, tokens=TOKENS, log=log, world_size=2))

    results = [json.loads(line) for line in log.read_text().splitlines()]
    assert not [result for result in results if result["failure"]]
    gpu_serving.say(f"stock's attention: {stock_errors}")
    for result in (result for result in results if result["error"] is not None):
        limit = TOLERANCE
        if result["op"] in ("split", "direct_split") and not result["config"].get("own_kernel"):
            # vLLM's kernel attends. Its error varies a little with the order of the keys.
            limit = max(limit, 1.05 * stock_errors[result["tokens"]])
        assert result["error"] <= limit, result
    for op, entry in entries.items():
        row = entry.rows[{"all_reduce": 0, "borrowed_weights": 2}.get(op, 1)]  # a size it serves
        gpu_serving.say(f"{op}: {row}")
        assert row.error is not None and min(row.stock_us, row.glmpatch_us) > 0
