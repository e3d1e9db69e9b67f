"""The scheduler patches against stock vLLM's best settings. See docs/scheduler.md."""

import argparse
import contextlib
import fnmatch
import importlib.util
import json
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.scheduler import report
from bench.scheduler.workloads import DRAFT_SETTINGS, RIVALS, STEERED, SWEEP
from glmpatch.cli import exit_code_of
from glmpatch.errors import GlmpatchError

_SETTINGS = (STEERED, *RIVALS, *DRAFT_SETTINGS)


def _measure(args: argparse.Namespace) -> int:
    from bench.scheduler.serving import measure
    from glmpatch.checkpoint.synth import write_checkpoint
    from glmpatch.tuning.case import first_gpu

    chosen = [setting for setting in _SETTINGS if fnmatch.fnmatch(setting.name, args.only)]
    if not chosen:
        raise GlmpatchError(f"--only matches none of: {', '.join(s.name for s in _SETTINGS)}")
    gpu = first_gpu().name
    path = args.out / f"scheduler-{re.sub('[^a-z0-9]+', '-', gpu.lower())}.json"
    args.out.mkdir(parents=True, exist_ok=True)
    rows = json.loads(path.read_bytes()) if path.exists() else []
    logs = Path(tempfile.mkdtemp(prefix="glmpatch-scheduler-"))
    for setting in chosen:
        if any(row["setting"] == setting.name for row in rows):
            continue
        log = logs / f"{setting.name}.log"
        print(f"{setting.name}: the server's log is {log}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            write_checkpoint(Path(folder, "rank"), "rank")
            loads = measure(Path(folder, "rank"), setting, args.server_args, log)
        print(json.dumps(loads), flush=True)
        common = {"gpu": gpu, "commit": _commit(), "setting": setting.name}
        rows += [{"case": f"scheduler/{load}", **common, **each} for load, each in loads.items()]
        path.write_text(json.dumps(rows, indent=1) + "\n")
    scores: report.Scores = {}
    for row in rows:
        scores.setdefault(row["setting"], {})[row["case"].removeprefix("scheduler/")] = row
    print(*report.verdicts(scores), f"Results: {path}", sep="\n")
    if importlib.util.find_spec("matplotlib"):
        report.plot(scores, f"One TP=8 rank on {gpu}", path.with_suffix(".svg"))
    return 0


def _commit() -> str:
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "-C", str(Path(__file__).parent), "rev-parse", "--short", "HEAD"]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    return "unknown"


def _simulate(args: argparse.Namespace) -> int:
    from bench.scheduler.simulation import simulate

    scores = {each.name: simulate(each) for each in dict.fromkeys((*SWEEP, *_SETTINGS))}
    best = sorted(SWEEP, key=lambda each: report.rank(scores[each.name]["mixed"]), reverse=True)
    print("Simulated, on a model of one rank on an H100. None of this is a measurement.")
    for setting in (STEERED, *best[:5]):
        mixed, lone = scores[setting.name]["mixed"], scores[setting.name]["lone"]
        print(
            f"{setting.name}: {mixed['within_limits']} of {mixed['requests']} within limits, "
            f"slowest first token {mixed['ttft_max_ms']:.0f} ms, {lone['ttft_max_ms']:.0f} ms alone"
        )
    print(*report.verdicts(scores), sep="\n")
    return 0


def _overhead(args: argparse.Namespace) -> int:
    from bench.scheduler.overhead import measure_overhead

    for call, (ours, whole) in measure_overhead().items():
        print(f"{call}: {ours:.0f} us of {whole:.0f} are ours")
    return 0


def main() -> int:
    modes = {"measure": _measure, "simulate": _simulate, "overhead": _overhead}
    parser = argparse.ArgumentParser(prog="python -m bench.scheduler", description=__doc__)
    add = parser.add_argument
    add("mode", nargs="?", choices=modes, default="measure", help="only measure needs a GPU")
    add("--only", default="*", metavar="GLOB", help="the settings to measure, by name")
    add("--out", type=Path, default=Path(__file__).parents[1] / "results", metavar="DIR")
    add("--server-args", type=shlex.split, default=[], metavar="WORDS", help="for every server")
    args = parser.parse_args()
    return exit_code_of(lambda: modes[args.mode](args))


if __name__ == "__main__":
    sys.exit(main())
