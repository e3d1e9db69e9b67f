"""CPU trials with planted faults, for the tuner's tests.

PLANTED holds JSON: {op: [config, ...]}, and optionally "boot", "owns_layout" and "wrong" configs. A
config's "fault" is what its kernel does, at its "only" token count if it has one. Its "us" is its
time; stock's is 100. With a "rank", only that one has the fault and the time, and the others take
50 us. Each boot and each check is appended to the file PLANTED_CALLS.

A whole layer takes 1,000 us, less what each config saves: its "saves", or else its lead over stock,
and the "a_saves" or "b_saves" of its kernels.
PLANTED_GPU is the machine's GPU, as "name, capability".
"""

import contextlib
import ctypes
import json
import math
import os
import resource
import subprocess
import sys
import time
from types import SimpleNamespace

from glmpatch.host import gpus
from glmpatch.tuning import tuner
from glmpatch.tuning.trials import WHOLE_LAYERS

OPENER = f"{__name__}:open_trials"


def _record(*call):
    with open(os.environ["PLANTED_CALLS"], "a") as file:
        print(json.dumps(call), file=file)


def _act(fault):
    if fault == "crash":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    if fault == "hang":
        time.sleep(600)
    if fault == "hang with a compiler":
        compiler = subprocess.Popen(["sleep", "600"])
        _record("compiler", compiler.pid)
        compiler.wait()
    if fault == "poison":  # what torch does once a kernel has touched a bad address
        cuda = SimpleNamespace(is_initialized=lambda: True, synchronize=lambda: 1 / 0)
        sys.modules["torch"] = SimpleNamespace(cuda=cuda)
    if fault in ("raise", "poison"):
        raise RuntimeError("planted")


def _on_this_rank(config):
    is_another = "rank" in config and config["rank"] != int(os.environ["RANK"])
    return {"us": 50} if is_another else config


class _Trial:
    tolerance = 0.01

    def __init__(self, op, settings):
        self._op, self._settings = op, settings
        self.owns_layout = settings.get("owns_layout", False)

    def candidates(self, tokens):
        return self._settings[self._op]

    def prepare(self, cases):
        _act(self._settings.get("prepare"))

    def error(self, tokens, config):
        _record("error", self._op, tokens, config)
        config = _on_this_rank(config)
        fault = config.get("fault") if config.get("only", tokens) == tokens else None
        _act(fault or os.environ.get(f"PLANTED_AT_{self._op}_{tokens}"))
        time.sleep(config.get("sleep", 0))
        fault = "wrong" if config in self._settings.get("wrong", ()) else fault
        return {"wrong": 0.5, "nan": math.nan}.get(fault, 0.001)

    def time_us(self, tokens, config):
        _record("time", self._op, tokens, config)
        return 100.0 if config is None else _on_this_rank(config)["us"]


class _WholeLayers:
    def __init__(self, settings):
        self._fault = settings.get("in_layers")

    def time_us(self, tokens, configs):
        _record("layers", tokens, configs)
        _act(self._fault)
        savings = [{"saves": 100 - each["us"]} | each for each in configs.values()]
        return 1000.0 - sum(us for each in savings for k, us in each.items() if k.endswith("saves"))


@contextlib.contextmanager
def open_trials(shape, cache_format, ops, backends=None, ranks=1):
    settings = json.loads(os.environ["PLANTED"])
    _record("boot", os.getpid(), shape.heads, cache_format, backends, list(ops))
    if ranks > 1:
        _record("rank", *(os.environ[name] for name in ("RANK", "WORLD_SIZE", "MASTER_PORT")))
    print("the planted trials are booting")
    _act(settings.get("boot"))
    trials = {op: _Trial(op, settings) for op in ops if op in settings}
    yield trials | {WHOLE_LAYERS: _WholeLayers(settings)}


def visible_gpus():
    name, _, capability = os.environ["PLANTED_GPU"].partition(", ")
    return [gpus.Gpu(name, int(float(capability)), 2**37)] if name else []


def install():
    tuner._OPENER, gpus.visible_gpus = OPENER, visible_gpus


def main():
    """Runs `glmpatch` on the planted trials."""
    from glmpatch import cli

    install()
    sys.exit(cli.main())
