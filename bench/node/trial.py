"""The node's trial of `split` beside the stand-in: `python -m bench.node.trial`.

It is only timed, since the other ranks' answers are echoes. Its plan never reaches a real server.
"""

import os
import statistics
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench import rank
from glmpatch import envs
from glmpatch.errors import GlmpatchError
from glmpatch.host.gpus import NODE_GPUS
from glmpatch.ops import OPS
from glmpatch.ops.split import OP
from glmpatch.patching.patcher import Patcher
from glmpatch.plan import Entry, NoEntry, Row
from glmpatch.plan.entry import Key
from glmpatch.plan.shape import GLM_5_2_RANK
from glmpatch.plan.store import cache_folder, find, plan_paths, read_plan, write_plan
from glmpatch.tuning.case import first_gpu
from glmpatch.tuning.verdict import decide

WORKER = "bench.node.worker.ModelledWorker"
_ROUNDS = 3


def _plan() -> Path:
    return cache_folder() / "bench-node-plan.json"


def _key() -> Key:
    gpu = first_gpu()
    return Key.current(OP, gpu.name, GLM_5_2_RANK, gpu.default_cache_format, NODE_GPUS)


def run_if_needed() -> None:
    try:
        find(_key(), [_plan()])
    except NoEntry:
        environment = os.environ | rank.environment(rank.STOCK)
        if subprocess.call([sys.executable, "-m", __name__], env=environment):
            raise GlmpatchError("The trial of split failed; its log is above.") from None


def add_to_own_plan() -> None:
    """For a worker. Its launcher saw one rank, and so left the op out."""
    entries = [entry for path in (*plan_paths(), _plan()) for entry in read_plan(path)]
    write_plan(merged := _plan().with_suffix(".served"), entries)
    os.environ[envs.PLAN] = str(merged)


def _main() -> None:
    # These import torch and vLLM.
    from glmpatch.ops.split.trial import SplitTrial
    from glmpatch.ops.testbed.compiling import Compiler
    from glmpatch.ops.testbed.engine import stock_layers

    key, rows = _key(), []
    engine = stock_layers(GLM_5_2_RANK, first_gpu().default_cache_format, worker_cls=WORKER)
    with Compiler(is_idle=True) as compiler, engine as layers:
        Patcher([op.patch for op in OPS.values()]).install()
        trial = SplitTrial(replace(layers, ranks=NODE_GPUS), compiler)
        for tokens in OP.tokens:
            row, time_us = Row(tokens, None, "it has no config"), partial(trial.time_us, tokens)
            if config := min(trial.candidates(tokens), key=time_us, default=None):
                own_us = statistics.median(time_us(config) for _ in range(_ROUNDS))
                row = Row(tokens, config, "", time_us(None), own_us)
            print(row, flush=True)
            rows.append(row)
    write_plan(_plan(), [Entry(key, decide(rows, owns_layout=False))])


if __name__ == "__main__":
    _main()
