"""`mini` at TP=8 passes the gate with every exchange forced on, in graphs and with MTP.

On one GPU an exchange waits for eight time slices, so no trial would choose it.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import pytest

from glmpatch.evaluation.client import Client
from glmpatch.evaluation.gate import acceptance, recorder
from glmpatch.evaluation.gate.verdict import judge
from glmpatch.evaluation.target import STOCK
from glmpatch.host.files import write_json
from glmpatch.ops import OPS
from glmpatch.plan import Entry, Row, Shape
from glmpatch.plan.store import plan_paths, write_plan
from glmpatch.serving.at_work import at_work
from glmpatch.tuning.case import first_gpu, read_model_config
from glmpatch.tuning.tuner import Job, current_entries
from glmpatch_kernels.exchange.config import AllReduceConfig, RowsConfig
from glmpatch_kernels.indexer.config import IndexerConfig
from support import gpu_serving
from support.eight_ranks import RANKS, needs_eight_ranks
from support.gpu_serving import say
from support.mini_at_tp8 import prompt_set, serving

pytestmark = [pytest.mark.gpu, needs_eight_ranks]

FORCED = {
    "all_reduce": AllReduceConfig(),
    "split_indexer": IndexerConfig(),
    "split_attention": RowsConfig(),
}


def forced_plan(folder, path):
    """The other ops keep the entries that they have."""
    gpu, shape = first_gpu(), Shape.from_config(read_model_config(folder), RANKS)
    job = Job(gpu.name, shape, gpu.default_cache_format, list(OPS), plan_paths(), world_size=RANKS)
    entries, _ = current_entries(job)
    for op, config in FORCED.items():
        entries[op] = Entry(job.key(op), (Row(max(OPS[op].tokens), asdict(config)),))
    write_plan(path, entries.values())
    return path


def recorded(folder, out, name, env):
    with serving(folder, out, name, env) as server:
        client = Client(server.url, timeout_s=240)
        recording = recorder.record_prompts(client, name, prompt_set())
        if env is STOCK:
            recording = recorder.with_repeat(client, recording)
        recording.save(out / f"{name}.json")
        write_json(out / f"{name}.receipts.json", receipts := server.receipts())
    return recording, receipts


@pytest.fixture(scope="module")
def sides(tmp_path_factory):
    folder = gpu_serving.checkpoint(tmp_path_factory, "mini")
    out = gpu_serving.output_folder(tmp_path_factory, "exchanges")
    forced = {
        "GLMPATCH": "on",
        "GLMPATCH_ENABLE": ",".join(FORCED),
        "GLMPATCH_PLAN": str(forced_plan(folder, out / "plan.json")),
        "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1",
        "XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache")),  # no stall is read, or left
    }
    with ThreadPoolExecutor(2) as pool:
        return {
            name: pool.submit(recorded, folder, out, name, env)
            for name, env in (("patched", forced), ("stock", STOCK))
        }


def test_every_rank_launches_every_exchange(sides):
    _, receipts = sides["patched"].result()
    work = at_work(receipts)
    say("\n".join(work.lines()))
    assert {rank for rank, _ in gpu_serving.kernel_entries(receipts)} == set(range(RANKS))
    assert set(FORCED) <= set(work.ops)


def test_the_gate_passes_against_stock_with_accepted_drafts(sides):
    (reference, _), (candidate, _) = (sides[name].result() for name in ("stock", "patched"))
    say(verdict := judge(reference, candidate))
    assert verdict.passed, str(verdict)
    assert acceptance.overall(candidate.acceptance[:3]) > 0.5
