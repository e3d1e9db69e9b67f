"""A server for the launcher to supervise where there is no GPU: processes, signals and receipts.

It is no model server. Each rank is a process that ignores SIGTERM, and reports real phases and a
real receipt. Every pid is noted in the folder TOY_PIDS. The launcher tunes only if trials are
PLANTED. TOY_CONSTANTS sets glmpatch's, as JSON: {"serving.watch._IN_A_PATCH_S": 1}.

TOY_FAULT names a fault; TOY_PATCHED_FAULT one that needs a patch to be on; and TOY_ADD_FAULT or
TOY_DOUBLE_FAULT one that needs that patch. Those in ACTS happen in rank 1: on that patch's behalf,
or else in the phase after an "@" (by default "warming_up").
"""

import argparse
import contextlib
import ctypes
import http.server
import json
import os
import pkgutil
import resource
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import glmpatch
from glmpatch.ops import OPS
from glmpatch.patching import activation, blame, receipt_reports, receipts
from support.example_patches import ADD, DOUBLE, patch

PHASES = ("setting_up", "loading", "profiling")
# Importing glmpatch would refuse the names of the toy's patches.
HOOK = f"""import os
disabled = os.environ.pop("GLMPATCH_DISABLE", "")
import {__name__} as toy
os.environ["GLMPATCH_DISABLE"] = disabled
toy.pretend_gpus()
"""


def install(folder):
    """Returns the variables that make the launcher start this program in place of `vllm`."""
    from support.launching import ROOT, environment, python_path

    (folder / "pids").mkdir(parents=True)
    (folder / "vllm").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m {__name__} "$@"\n')
    (folder / "vllm").chmod(0o755)
    (folder / "sitecustomize.py").write_text(HOOK)
    return {
        "PATH": f"{folder}{os.pathsep}{environment()['PATH']}",
        "PYTHONPATH": python_path(folder, ROOT, ROOT / "kernels", ROOT / "tests"),
        "TOY_PIDS": str(folder / "pids"),
    }


def pretend_gpus():
    from glmpatch.host import gpus

    gpus.visible_gpus = lambda: [gpus.ASSUMABLE[os.environ.get("TOY_GPU", "h200")]] * 2
    sys.modules["glmpatch.serving.doctor"] = types.SimpleNamespace(check_config=lambda *_: None)
    if "TOY_CONSTANTS" in os.environ:  # Reading vLLM's source is most of a toy's start.
        pkgutil.resolve_name("glmpatch.patching.checks").check_patches = lambda _: None
    patches = (ADD, DOUBLE)
    if "PLANTED" in os.environ:
        from support import planted_trials

        planted_trials.install()
        gpus.visible_gpus = lambda: planted_trials.visible_gpus() * 2
        planted_trials.tuner._HANG_S = 2
        patches += tuple(patch(name) for name, op in OPS.items() if not op.exchanges)
    else:
        planning = types.SimpleNamespace(served_plan=lambda *_: contextlib.nullcontext("the plan"))
        sys.modules["glmpatch.serving.planning"] = planning
    glmpatch.patches.PATCHES = glmpatch._PATCHES = patches
    activation.activate(patches)
    for name, value in json.loads(os.environ.get("TOY_CONSTANTS", "{}")).items():
        module, _, constant = name.rpartition(".")
        setattr(pkgutil.resolve_name(f"glmpatch.{module}"), constant, value)


def fail(error):
    raise error


def load_weights():
    raise OSError("the shard is damaged")


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def spin():
    while True:
        pass


def compile_silently():
    code = "import time\nend = time.time() + 4\nwhile time.time() < end: pass"
    subprocess.run([sys.executable, "-IS", "-c", code], check=True)


def read_slowly():
    kept = []
    for _ in range(16):
        kept.append(b"x" * (8 << 20))
        time.sleep(0.25)


ACTS = {
    "raise": lambda: fail(RuntimeError(f"planted {os.environ.get('VLLM_API_KEY')}")),
    "oom": lambda: fail(RuntimeError("CUDA out of memory")),
    "damaged": load_weights,
    "segfault": segfault,
    "sleep": lambda: time.sleep(120),
    "spin": spin,
    "compile": compile_silently,
    "read": read_slowly,
    "stop": lambda: (os.kill(os.getppid(), signal.SIGHUP), time.sleep(120)),
}


def fault_of(patch=None):
    if patch:
        return activation.is_applied(patch) and os.environ.get(f"TOY_{patch.upper()}_FAULT")
    patched = os.environ.get("GLMPATCH") != "off" and os.environ.get("TOY_PATCHED_FAULT")
    return patched or os.environ.get("TOY_FAULT", "")


def act(rank, phase):
    name, _, where = fault_of().partition("@")
    if rank == 1 and name in ACTS and (where or "warming_up") == phase:
        ACTS[name]()


def warm_up(worker):
    act(worker.rank, "warming_up")
    for name in ("add", "double"):
        with blame.on(name, "capturing its graphs"):
            if worker.rank == 1:
                ACTS.get(fault_of(name), int)()
        if fault_of(name) == "check":
            receipts.failed(name, "its replay differs from stock")


def work(rank):
    fault = fault_of() if rank == 1 else None
    for phase in PHASES:
        getattr(blame, phase)(act)(rank, phase)
    if fault == "unpatched":
        glmpatch.deactivate()
    declines = fault_of() == "declined"
    (receipts.declined if declines else receipts.chosen)("add", "every size")
    receipts.note("add", "plan", os.environ.get("GLMPATCH_PLAN"))
    if fault != "idle" and not declines:
        receipts.launched("add", "adder")
    if fault != "silent":
        receipt_reports.after_warm_up(warm_up)(types.SimpleNamespace(rank=rank))


def start_rank(rank):
    done, tell = os.pipe()
    if pid := os.fork():
        Path(os.environ["TOY_PIDS"], str(pid)).touch()
        os.close(tell)
        if not os.read(done, 1):
            sys.exit(3)
        return
    try:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        work(rank)
        os.write(tell, b".")
        time.sleep(120)
    except Exception:
        time.sleep(float(os.environ.get("TOY_LINGER_S", 0)))  # as vLLM's workers may
    finally:
        os._exit(0)


class Health(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path != "/health":
            receipts.launched("add", self.path)
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


def main():
    parser = argparse.ArgumentParser()
    for name, default in ("port", 0), ("tensor-parallel-size", 1), ("nnodes", 1), ("node-rank", 0):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--headless", action="store_true")
    args = parser.parse_known_args()[0]
    Path(os.environ["TOY_PIDS"], str(os.getpid())).write_text("server")
    if fault_of() == "usage":
        parser.error("this argument is wrong")
    activation._patcher._check()  # as importing vLLM would, but in less time
    count = args.tensor_parallel_size // args.nnodes
    start = start_rank if args.tensor_parallel_size > 1 else work  # as vLLM's executors do
    with blame.on(None, blame.ENGINE):
        for worker in reversed(range(count)):  # No rank of vLLM gets ahead of one that fails.
            start(args.node_rank * count + worker)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, lambda number, _: sys.exit(40 + number))
    if fault_of() == "crash":
        print("ValueError: the cause", *["noise"] * 50, sep="\n", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    if args.headless or fault_of() == "hang":
        time.sleep(120)
    receipt_reports.after_engine_start(id)(None)
    http.server.HTTPServer(("127.0.0.1", args.port), Health).serve_forever()


if __name__ == "__main__":
    main()
