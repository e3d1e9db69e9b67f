"""The scheduler patches against stock vLLM's best settings. See docs/scheduler.md."""

import argparse
import contextlib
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
from bench.scheduler import agents, report, workloads
from bench.scheduler.workloads import (
    ALONE,
    DRAFT_SETTINGS,
    LARGEST,
    RIVALS,
    STEERED,
    SWEEP,
    Setting,
)
from glmpatch.errors import GlmpatchError
from glmpatch.host.exits import exit_code_of
from glmpatch.host.files import make_writable, write_json

_SETTINGS = (STEERED, *RIVALS, LARGEST, *ALONE, *DRAFT_SETTINGS)
_ROUND_S = 240  # allowed for one: a start, its loads, and the stop


def _rounds(settings: list[Setting], paired: bool) -> list[list[Setting]]:
    """The settings of one server each, or of two. Only two with drafts fit together."""
    servers = [
        [setting for setting in settings if setting.server == server]
        for server in dict.fromkeys(setting.server for setting in settings)
    ]
    rounds = []
    while servers:
        rounds.append(servers.pop(0))
        if paired and servers and rounds[-1][0].drafts:
            rounds[-1] += servers.pop(0)
    return rounds


def _scores(rows: list[recording.Row]) -> report.Scores:
    scores: report.Scores = {}
    for row in rows:
        if row.get("loads", 1) == workloads.VERSION:
            scores.setdefault(row["setting"], {})[row["case"].removeprefix("scheduler/")] = row
    return scores


def _measure(args: argparse.Namespace) -> int:
    from bench.scheduler.serving import measure_rounds
    from glmpatch.checkpoint.synth import write_checkpoint
    from glmpatch.tuning.case import first_gpu

    start = time.monotonic()
    in_turns = args.mode == "turns"
    known = [each for each in DRAFT_SETTINGS if not each.patches] if in_turns else _SETTINGS
    chosen = [each for each in known if any(fnmatchcase(each.name, glob) for glob in args.only)]
    if not chosen:
        raise GlmpatchError(f"--only matches none of: {', '.join(each.name for each in known)}")
    gpu = first_gpu().name
    path = recording.results_file(args.out, "scheduler", gpu)
    rows = json.loads(path.read_bytes()) if path.exists() else []
    scores = _scores(rows)
    logs = Path(tempfile.mkdtemp(prefix="glmpatch-scheduler-"))
    missing = [
        each
        for each in chosen
        if not any(load.startswith("turns") == in_turns for load in scores.get(each.name, ()))
    ]
    rounds = _rounds(missing, args.paired and not in_turns)
    print(f"The servers' logs are in {logs}", flush=True)
    write_checkpoint(logs / "rank", "rank")  # only its config: the weights are made at load
    results = measure_rounds(logs / "rank", rounds, args.server_args, logs, in_turns)
    common = {"gpu": gpu, "loads": workloads.VERSION, **recording.stamp()}
    with contextlib.closing(results):
        for done, found in enumerate(results, 1):
            for setting, loads in found.items():
                print(f"{setting.name}: {json.dumps(loads)}", flush=True)
                rows += [
                    {"case": f"scheduler/{load}", "setting": setting.name, **common, **figures}
                    for load, figures in loads.items()
                ]
            write_json(path, rows)
            left = [setting.name for settings in rounds[done:] for setting in settings]
            if left and time.monotonic() - start + _ROUND_S > 60 * args.minutes:
                print(f"Out of time. Run it again for: {', '.join(left)}")
                break
    scores = _scores(rows)
    print(*report.verdicts(scores), f"Results: {path}", sep="\n")
    if importlib.util.find_spec("matplotlib"):
        report.plot(scores, f"One TP=8 rank on {gpu}", path.with_suffix(".svg"))
    return 0


def _measure_agents(args: argparse.Namespace) -> int:
    from bench.scheduler.agents_served import measure_agents
    from glmpatch.host.gpus import visible_gpus

    settings = agents.MEASURED if args.only == ["*"] else agents.matching(args.only)
    if not (gpus := visible_gpus()):
        raise GlmpatchError("This needs a GPU. simulate-agents does not.")
    path, rows = recording.results_file(args.out, "scheduler-agents", gpus[0].name), []
    logs = args.logs or Path(tempfile.mkdtemp(prefix="glmpatch-scheduler-"))
    print(f"The servers' logs are in {logs}", flush=True)
    for row in measure_agents(settings, args.layers, args.server_args, make_writable(logs)):
        print(json.dumps(row), flush=True)
        rows.append(row | {"gpu": gpus[0].name} | recording.stamp())
        write_json(path, rows)
    return 0


def _simulate(args: argparse.Namespace) -> int:
    from bench.scheduler.simulation import simulate

    scores = {each.name: simulate(each) for each in dict.fromkeys((*SWEEP, *_SETTINGS))}
    print("Simulated, on a model of one rank on an H200. None of this is a measurement.")
    for load in workloads.RATES:
        ranks = {each: report.rank(scores[each.name][load]) for each in SWEEP}
        best = sorted(ranks, key=ranks.__getitem__, reverse=True)
        for setting in (STEERED, *ALONE, *best[:5], LARGEST):
            got, lone = scores[setting.name][load], scores[setting.name]["lone"]
            print(
                f"{setting.name}: {got['within_limits']} of {got['requests']} within limits, "
                f"slowest first token {got['ttft_max_ms']:.0f} ms, {lone['ttft_max_ms']:.0f} ms "
                f"alone ({load})"
            )
    print(*report.verdicts(scores), sep="\n")
    return 0


def _random(args: argparse.Namespace) -> int:
    from bench.scheduler import sweeps

    if args.loads < 1:
        raise GlmpatchError("--loads must be at least 1.")
    seeds = range(args.first_seed, args.first_seed + args.loads)
    path, stamp = make_writable(args.out) / "scheduler-random.json", recording.stamp()
    for row in sweeps.random_loads(seeds, 60 * args.minutes):
        write_json(path, [row | stamp])
    print(json.dumps(row, indent=2))
    return int(bool(row["failed_seeds"]))


def _simulate_agents(args: argparse.Namespace) -> int:
    from bench.scheduler import sweeps

    stamp = recording.stamp()
    rows = [row | stamp for row in sweeps.agent_settings(agents.matching(args.only))]
    print("Simulated, on a model of one rank on an H200. The best of each side:")
    print(*map(json.dumps, sweeps.best_of_each_side(rows)), sep="\n")
    write_json(make_writable(args.out) / "scheduler-agents-simulated.json", rows)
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
    modes = {
        "measure": _measure,
        "turns": _measure,
        "agents": _measure_agents,
        "simulate": _simulate,
        "simulate-agents": _simulate_agents,
        "random": _random,
        "overhead": _overhead,
    }
    parser = argparse.ArgumentParser(prog="python -m bench.scheduler", description=__doc__)
    add = parser.add_argument
    add("mode", nargs="?", choices=modes, default="measure", help="the first three need a GPU")
    add("--only", nargs="+", default=["*"], metavar="GLOB", help="the settings to measure")
    add(
        "--minutes",
        type=float,
        default=8,
        help="start no further server or load that may end later",
    )
    add("--paired", action="store_true", help="start two draft servers at once; needs 140 GB")
    add("--layers", type=int, default=23, help="of the agents' model; three fit an H200")
    add("--logs", type=Path, metavar="DIR", help="for the logs of the agents' servers")
    add("--loads", type=int, default=4000, help="how many random loads")
    add("--first-seed", type=int, default=20_000, help="the policy was tuned on lower seeds")
    add("--out", type=Path, default=Path(__file__).parents[1] / "results", metavar="DIR")
    add("--server-args", type=shlex.split, default=[], metavar="WORDS", help="for every server")
    args = parser.parse_args()
    return exit_code_of(lambda: modes[args.mode](args))


if __name__ == "__main__":
    sys.exit(main())
