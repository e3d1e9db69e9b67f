"""`short_first` against stock vLLM's best settings: on random loads, and on coding agents."""

import argparse
import pkgutil
import shlex
import sys
from pathlib import Path

from bench import recording
from glmpatch.evaluation.benchmark.session import positive
from glmpatch.host.exits import exit_code_of

# By name, since the simulation imports vLLM, which a mistyped option need not wait for.
_MODES = {
    "agents": "bench.scheduler.agents_served:measure_agents",
    "simulate-agents": "bench.scheduler.sweeps:simulate_agents",
    "random": "bench.scheduler.sweeps:simulate_random_loads",
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.scheduler", description=__doc__)
    add, count = parser.add_argument, positive(int)
    add("mode", choices=_MODES, help="only the first needs a GPU")
    add("--only", nargs="+", default=["*"], metavar="GLOB", help="the settings to measure")
    add("--minutes", type=float, default=8, help="begin no further random loads after this long")
    add("--layers", type=count, default=23, help="of the agents' model; three fit an H200")
    add("--logs", type=Path, default=Path("runs", "bench"), metavar="DIR", help="the servers'")
    add("--loads", type=count, default=4000, help="how many random loads")
    add("--first-seed", type=int, default=20_000, help="the policy was tuned on lower seeds")
    add("--server-args", type=shlex.split, default=[], metavar="WORDS", help="for every server")
    recording.add_out(parser)
    args = parser.parse_args()
    return pkgutil.resolve_name(_MODES[args.mode])(args)


if __name__ == "__main__":
    sys.exit(exit_code_of(main))
