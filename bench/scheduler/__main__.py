"""The scheduler patches against stock vLLM's best settings. See docs/scheduler.md."""

import argparse
import importlib.util
import json
import re
import shlex
import sys
import tempfile
import time
from fnmatch import fnmatchcase
from pathlib import Path

from bench import recording
from bench.scheduler import report
from bench.scheduler.workloads import DRAFT_SETTINGS, LARGEST, RIVALS, STEERED, SWEEP
from glmpatch.cli import exit_code_of
from glmpatch.errors import GlmpatchError
from glmpatch.serving.files import make_writable, write_json

_SETTINGS = (STEERED, LARGEST, *RIVALS, *DRAFT_SETTINGS)
_SETTING_S = 210  # allowed for one: a start of 60 to 90 s, at most 110 s of loads, and the stop


def _measure(args: argparse.Namespace) -> int:
    from bench.scheduler.serving import measure
    from glmpatch.checkpoint.synth import write_checkpoint
    from glmpatch.tuning.case import first_gpu

    start = time.monotonic()
    chosen = [each for each in _SETTINGS if any(fnmatchcase(each.name, g) for g in args.only)]
    if not chosen:
        raise GlmpatchError(f"--only matches none of: {', '.join(s.name for s in _SETTINGS)}")
    gpu = first_gpu().name
    path = recording.results_file(args.out, "scheduler", gpu)
    rows = json.loads(path.read_bytes()) if path.exists() else []
    logs = Path(tempfile.mkdtemp(prefix="glmpatch-scheduler-"))
    missing = [each for each in chosen if all(row["setting"] != each.name for row in rows)]
    for index, setting in enumerate(missing):
        if index and time.monotonic() - start + _SETTING_S > 60 * args.minutes:
            print(f"Out of time. Run it again for: {', '.join(s.name for s in missing[index:])}")
            break
        log = logs / f"{setting.name}.log"
        print(f"{setting.name}: the server's log is {log}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            write_checkpoint(Path(folder, "rank"), "rank")
            loads = measure(Path(folder, "rank"), setting, args.server_args, log)
        print(json.dumps(loads), flush=True)
        common = {"gpu": gpu, "setting": setting.name, **recording.stamp()}
        rows += [{"case": f"scheduler/{load}", **common, **each} for load, each in loads.items()]
        write_json(path, rows)
    scores: report.Scores = {}
    for row in rows:
        scores.setdefault(row["setting"], {})[row["case"].removeprefix("scheduler/")] = row
    print(*report.verdicts(scores), f"Results: {path}", sep="\n")
    if importlib.util.find_spec("matplotlib"):
        report.plot(scores, f"One TP=8 rank on {gpu}", path.with_suffix(".svg"))
    return 0


def _simulate(args: argparse.Namespace) -> int:
    from bench.scheduler.simulation import simulate

    scores = {each.name: simulate(each) for each in dict.fromkeys((*SWEEP, *_SETTINGS))}
    best = sorted(SWEEP, key=lambda each: report.rank(scores[each.name]["mixed"]), reverse=True)
    print("Simulated, on a model of one rank on an H200. None of this is a measurement.")
    for setting in (STEERED, *best[:5], LARGEST):
        mixed, lone = scores[setting.name]["mixed"], scores[setting.name]["lone"]
        print(
            f"{setting.name}: {mixed['within_limits']} of {mixed['requests']} within limits, "
            f"slowest first token {mixed['ttft_max_ms']:.0f} ms, {lone['ttft_max_ms']:.0f} ms alone"
        )
    print(*report.verdicts(scores), sep="\n")
    return 0


def _overhead(args: argparse.Namespace) -> int:
    from bench.scheduler.overhead import measure_overhead

    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    common = {"cpu": model[1] if model else "unknown", **recording.stamp()}
    rows = [row | common for row in measure_overhead()]
    for row in rows:
        print("{case}: {added_median_us} us of {whole_call_median_us} are ours".format(**row))
    write_json(make_writable(args.out) / "scheduler-overhead.json", rows)
    return 0


def main() -> int:
    modes = {"measure": _measure, "simulate": _simulate, "overhead": _overhead}
    parser = argparse.ArgumentParser(prog="python -m bench.scheduler", description=__doc__)
    add = parser.add_argument
    add("mode", nargs="?", choices=modes, default="measure", help="only measure needs a GPU")
    add("--only", nargs="+", default=["*"], metavar="GLOB", help="the settings to measure")
    add("--minutes", type=float, default=8, help="start no further setting that may end later")
    add("--out", type=Path, default=Path(__file__).parents[1] / "results", metavar="DIR")
    add("--server-args", type=shlex.split, default=[], metavar="WORDS", help="for every server")
    args = parser.parse_args()
    return exit_code_of(lambda: modes[args.mode](args))


if __name__ == "__main__":
    sys.exit(main())
