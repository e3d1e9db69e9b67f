"""One of two ranks that share a GPU: `python -m support.two_ranks FOLDER CACHE_FORMAT`.

Both ranks play the same cases in order, on one engine's layers. Each writes what it saw to
FOLDER/RANK-CASE.json and judges nothing, since a rank that stopped early would strand the other.
"""

import contextlib
import hashlib
import itertools
import json
import os
import pkgutil
import sys
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from vllm.config import get_current_vllm_config
from vllm.models.common.ops import fused_allreduce_rms_norm as vllm_all_reduce

from glmpatch.ops import OPS
from glmpatch.ops.adoption import from_every_rank
from glmpatch.ops.all_reduce.adapter import norms_of
from glmpatch.ops.all_reduce.state import STATE
from glmpatch.ops.all_reduce.trial import AllReduceTrial
from glmpatch.ops.collectives import peers, watchdog
from glmpatch.ops.testbed import ranks
from glmpatch.ops.testbed.engine import stock_layers
from glmpatch.patching import receipts
from glmpatch.patching.patcher import Patcher
from glmpatch.plan import Entry, Row, stalls
from glmpatch.plan.entry import Key
from glmpatch.plan.shape import GLM_5_2_RANK
from glmpatch.plan.store import plan_paths, write_plan
from glmpatch_kernels.checking import worst_row_error
from glmpatch_kernels.exchange import op as exchange
from glmpatch_kernels.exchange.config import AllReduceConfig

SENT = AllReduceConfig(push=False)
# The watchdog looks ten times a second, and takes back its record of a wait that has ended.
WATCHDOG_LAG_S = 0.5


def injected(fault):
    """While it is entered, `fault(call, normed)` changes the results of our all-reduce."""
    right, calls = exchange.all_reduce_norm, itertools.count()

    def faulty(*arguments):
        normed, summed = right(*arguments)
        fault(next(calls), normed)
        return normed, summed

    return mock.patch.object(exchange, "all_reduce_norm", faulty)


def flip_a_bit(normed):
    normed.view(torch.int16)[0, 0].bitwise_xor_(1)


def digest(*tensors):
    return hashlib.sha256(torch.cat(tensors).view(torch.uint8).cpu().numpy().tobytes()).hexdigest()


class Rank:
    def __init__(self, index, layers):
        self.index, self.layers, self.config = index, layers, layers.runner.vllm_config
        self.norms = norms_of(layers.decoder[0], layers.shape.hidden)

    def start_afresh(self):
        receipts.clear()
        write_plan(plan_paths()[0], [])
        for norm in self.norms:
            STATE.set(norm, None)

    def plan(self, op, rows):
        key = Key.current(OPS[op], torch.cuda.get_device_name(), self.layers.shape, None, 2)
        made = (Row(tokens, config and asdict(config), "slower") for tokens, config in rows.items())
        write_plan(plan_paths()[0], [Entry(key, tuple(made))])

    def install(self, op, *models):
        """What the op adds to vLLM's post-load step, which the engine has already run."""
        after_loading = pkgutil.resolve_name(OPS[op].patch.targets[0].replacement)(lambda *_: None)
        for model in models:
            time.sleep(WATCHDOG_LAG_S)
            after_loading(model, self.config.model_config, torch.device("cuda"))

    def reduced(self, norm, tokens):
        torch.manual_seed(tokens)
        x = torch.randn(3, tokens, self.layers.shape.hidden, device="cuda").bfloat16()
        return torch.cat(vllm_all_reduce.fused_allreduce_rms_norm(x[self.index], x[2], norm))

    def start_serving(self):
        self.plan("all_reduce", {2: SENT})
        self.install("all_reduce", self.norms[0])
        watchdog.after_warm_up(lambda _worker: None)(None)
        return self.norms[0]

    def alone(self):
        ops = [name for name, op in OPS.items() if op.exchanges]
        parallel = get_current_vllm_config().parallel_config
        with mock.patch.object(parallel, "tensor_parallel_size", 1):
            for op in ops:
                self.install(op, self.layers.decoder[0])
        return {op: receipts.activity(op)["declined"] for op in ops}

    def fault_on_rank_1(self, fault):
        """`fault` is a context, or None for a rank that has no plan."""
        if self.index == 0 or fault:
            self.plan("all_reduce", {2: SENT})
        with fault if self.index == 1 and fault else contextlib.nullcontext():
            self.install("all_reduce", *self.norms)  # the target's, and the draft's
            for norm in self.norms:
                self.reduced(norm, 1)
        return receipts.activity("all_reduce")

    def small_all_reduces(self):
        target, draft = self.norms
        steps = [(target, 2), (target, 3), (draft, 5), (target, 25), (target, 1)]
        stock = [self.reduced(*step).float() for step in steps]
        self.plan("all_reduce", {2: SENT, 4: None, 24: SENT})
        self.install("all_reduce", target, draft)
        ours = [self.reduced(*step) for step in steps]
        return {
            "receipt": receipts.activity("all_reduce"),
            "errors": list(map(worst_row_error, ours, stock)),
            "bits": digest(*ours),
            "share_buffers": STATE.get(target).mailboxes is STATE.get(draft).mailboxes,
        }

    def trial(self, config, fault=None, faulty_ranks=()):
        with injected(fault) if self.index in faulty_ranks else contextlib.nullcontext():
            return AllReduceTrial(self.layers, compiler=None).error(24, config and asdict(config))

    def slow_rank_1(self):
        norm, deadline = self.start_serving(), time.monotonic() + 20
        time.sleep(WATCHDOG_LAG_S)
        from_every_rank(None)
        while self.index == 1 and not stalls.objection("all_reduce"):
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        noticed = stalls.objection("all_reduce")
        bits = digest(self.reduced(norm, 1))
        time.sleep(2 * WATCHDOG_LAG_S)
        return {"noticed": noticed, "bits": bits, "left": stalls.objection("all_reduce")}

    def after_a_stall(self):
        if self.index == 0:
            stalls.record("all_reduce", 0, 1)
        self.reduced(self.start_serving(), 1)
        stalls.clear("all_reduce")
        return receipts.activity("all_reduce")

    def stall_rank_1(self):
        """Rank 0's watchdog ends its process, and the test ends rank 1."""
        norm = self.start_serving()
        watchdog.SERVING_LIMIT_S = 1.0  # Only now, as it is too short for the check at the start.
        watchdog.after_warm_up(lambda _worker: None)(None)
        from_every_rank(None)
        if self.index == 0:
            self.reduced(norm, 1).cpu()
        else:
            time.sleep(60)


def cases(rank):
    no_memory = mock.patch.object(peers, "_empty_inbox", lambda *_: 1 / 0)
    wrong_at_first = injected(lambda call, normed: call or normed.mul_(1.1))
    in_the_graph = ranks.INPUTS + 1
    return {
        "alone": rank.alone,
        # These two come before rank 1 has its buffers, which it then keeps.
        "no plan": partial(rank.fault_on_rank_1, None),
        "no memory": partial(rank.fault_on_rank_1, no_memory),
        "wrong": partial(rank.fault_on_rank_1, wrong_at_first),
        "small all-reduces": rank.small_all_reduces,
        "trial of stock": partial(rank.trial, None),
        "trial right": partial(rank.trial, SENT),
        "trial wrong": partial(rank.trial, SENT, lambda _, normed: normed.mul_(1.1), (0, 1)),
        "trial ranks differ": partial(rank.trial, SENT, lambda _, normed: flip_a_bit(normed), (1,)),
        "trial once": partial(
            rank.trial, SENT, lambda call, normed: call == in_the_graph and flip_a_bit(normed), (1,)
        ),
        "slow": rank.slow_rank_1,
        "after a stall": rank.after_a_stall,
        "stall": rank.stall_rank_1,
    }


def main(folder, cache_format):
    index = int(os.environ["RANK"])
    ranks.ROUNDS = 48  # Each exchange waits for a time slice.
    with stock_layers(GLM_5_2_RANK, cache_format, ranks=2) as layers:
        Patcher([op.patch for op in OPS.values()]).install()
        rank = Rank(index, layers)
        for name, case in cases(rank).items():
            rank.start_afresh()
            from_every_rank(None)
            print(f"case: {name}", flush=True)
            seen = json.dumps(case(), default=str)
            Path(folder, f"{index}-{name}.json").write_text(seen)


if __name__ == "__main__":
    main(*sys.argv[1:])
