"""`short_first` against stock vLLM's best settings: on random loads, and on coding agents."""

import argparse
import json
import shlex
import sys
import tempfile
from pathlib import Path

from bench import recording
from bench.scheduler import agents
from glmpatch.errors import GlmpatchError
from glmpatch.host.exits import exit_code_of
from glmpatch.host.files import make_writable, write_json


def _measure_agents(args: argparse.Namespace) -> int:
    from bench.scheduler.agents_served import measure_agents
    from glmpatch.tuning.case import first_gpu

    settings = agents.MEASURED if args.only == ["*"] else agents.matching(args.only)
    gpu = first_gpu().name
    path, rows = recording.results_file(args.out, "scheduler-agents", gpu), []
    logs = args.logs or Path(tempfile.mkdtemp(prefix="glmpatch-scheduler-"))
    for row in measure_agents(settings, args.layers, args.server_args, make_writable(logs)):
        print(json.dumps(row), flush=True)
        rows.append(row | {"gpu": gpu} | recording.stamp())
        write_json(path, rows)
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


def main() -> int:
    modes = {"agents": _measure_agents, "simulate-agents": _simulate_agents, "random": _random}
    parser = argparse.ArgumentParser(prog="python -m bench.scheduler", description=__doc__)
    add = parser.add_argument
    add("mode", choices=modes, help="only the first needs a GPU")
    add("--only", nargs="+", default=["*"], metavar="GLOB", help="the settings to measure")
    add("--minutes", type=float, default=8, help="begin no further random loads after this long")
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
