"""A server for the launcher to supervise where there is no GPU: processes, signals and receipts.

It is no model server. Each rank is a process that ignores SIGTERM and writes a real receipt.
TOY_FAULT spoils rank 1, or TOY_PATCHED_FAULT if the patches are on. Every pid is noted in the
folder TOY_PIDS. The launcher tunes only if trials are PLANTED.
"""

import argparse
import http.server
import os
import signal
import sys
import time
import types
from pathlib import Path

import glmpatch
from glmpatch.patching import activation, receipt_files, receipts
from support.example_patches import ADD


def install(folder):
    """Returns the variables that make the launcher start this program in place of `vllm`."""
    from support.launching import ROOT, environment, python_path

    (folder / "pids").mkdir(parents=True)
    (folder / "vllm").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m {__name__} "$@"\n')
    (folder / "vllm").chmod(0o755)
    (folder / "sitecustomize.py").write_text(f"import {__name__} as toy\ntoy.pretend_gpus()\n")
    return {
        "PATH": f"{folder}{os.pathsep}{environment()['PATH']}",
        "PYTHONPATH": python_path(folder, ROOT, ROOT / "kernels", ROOT / "tests"),
        "TOY_PIDS": str(folder / "pids"),
    }


def pretend_gpus():
    from glmpatch.host import gpus

    gpus.visible_gpus = lambda: [gpus.ASSUMABLE["h200"]] * 2
    sys.modules["glmpatch.serving.doctor"] = types.SimpleNamespace(check_config=lambda *_: None)
    glmpatch.patches.PATCHES = (ADD,)
    activation.activate([ADD])
    if "PLANTED" in os.environ:
        from support import planted_trials

        planted_trials.install()
        gpus.visible_gpus = lambda: planted_trials.visible_gpus() * 2
        planted_trials.tuner._HANG_S = 2
    else:
        planning = types.SimpleNamespace(plan_for_command=lambda *_: "the plan")
        sys.modules["glmpatch.serving.planning"] = planning


def start_rank(rank):
    done, tell = os.pipe()
    if pid := os.fork():
        Path(os.environ["TOY_PIDS"], str(pid)).touch()
        os.read(done, 1)
        return
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    fault = os.environ.get("TOY_FAULT") if rank == 1 else None
    if fault == "unpatched":
        glmpatch.deactivate()
    declines = os.environ.get("TOY_FAULT") == "declined"
    (receipts.declined if declines else receipts.chosen)("add", "every size")
    receipts.note("add", "plan", os.environ.get("GLMPATCH_PLAN"))
    if fault != "idle" and not declines:
        receipts.launched("add", "adder")
    if fault != "silent":
        receipt_files.after_warm_up(id)(types.SimpleNamespace(rank=rank))
    os.write(tell, b".")
    time.sleep(120)
    os._exit(0)


class Health(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path != "/health":
            receipts.launched("add", self.path)
        self.send_response(200)
        self.end_headers()


def main():
    parser = argparse.ArgumentParser()
    for name, default in ("port", 0), ("tensor-parallel-size", 1), ("nnodes", 1), ("node-rank", 0):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--headless", action="store_true")
    args = parser.parse_known_args()[0]
    Path(os.environ["TOY_PIDS"], str(os.getpid())).touch()
    if os.environ.get("GLMPATCH") != "off" and "TOY_PATCHED_FAULT" in os.environ:
        os.environ["TOY_FAULT"] = os.environ["TOY_PATCHED_FAULT"]
    activation._patcher._check()  # as importing vLLM would, but in less time
    count = args.tensor_parallel_size // args.nnodes
    for worker in range(count):
        start_rank(args.node_rank * count + worker)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, lambda number, _: sys.exit(40 + number))
    if os.environ.get("TOY_FAULT") == "crash":
        print("ValueError: the cause", *["noise"] * 50, sep="\n", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    if args.headless or os.environ.get("TOY_FAULT") == "hang":
        time.sleep(120)
    receipt_files.after_engine_start(id)(None)
    http.server.HTTPServer(("127.0.0.1", args.port), Health).serve_forever()


if __name__ == "__main__":
    main()
