"""Measures servers on the chosen workloads, and keeps each run as soon as it ends."""

import argparse
import hashlib
import importlib.metadata
import json
import math
import os
import re
import secrets
import shlex
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import glmpatch
from glmpatch.errors import GlmpatchError
from glmpatch.evaluation import texts
from glmpatch.evaluation.benchmark import load, report, tables, workloads
from glmpatch.evaluation.benchmark.results import FILE, Results, Run, Side
from glmpatch.evaluation.client import ServerError
from glmpatch.evaluation.target import Server, Target
from glmpatch.host.files import write_atomically, write_json
from glmpatch.host.gpus import describe_gpus

TUNED = ("--max-num-batched-tokens=16384", "--max-num-seqs=256")
"""What the fastest published stock vLLM run of this model adds to the launcher's defaults."""

_PRICE_PER_HOUR = 50.0
_PATCH_VARIABLES = ("GLMPATCH", "GLMPATCH_ENABLE", "GLMPATCH_DISABLE", "GLMPATCH_PLAN")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("benchmark")
    group.add_argument(
        "--workloads",
        nargs="+",
        choices=workloads.NAMES,
        metavar="NAME",
        help=f"some of: {', '.join(workloads.NAMES)}",
    )
    group.add_argument("--prompts", type=Path, metavar="FILE", help="add your own: text or JSONL")
    group.add_argument("--repeats", type=_positive(int), default=3, help="runs of each (default 3)")
    group.add_argument("--quick", action="store_true", help="short runs, to try things out")
    group.add_argument(
        "--price-per-hour",
        type=_positive(float),
        default=_PRICE_PER_HOUR,
        metavar="DOLLARS",
        help=f"of the whole server (default {_PRICE_PER_HOUR:g})",
    )


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise ValueError(text)
        return kind(text)

    return positive_number


@dataclass
class Session:
    """While `withheld`, no figure is shown or stored."""

    out: Path
    chosen: Sequence[workloads.Workload]
    repeats: int
    price_per_hour: float
    results: Results
    withheld: bool = False

    @classmethod
    def open(
        cls,
        args: argparse.Namespace,
        target: Target,
        own: Sequence[str],
        names: Sequence[str] | None,
    ) -> "Session":
        """Start afresh, or carry on from the results that are in the target's folder."""
        settings = {
            "server": target.url or target.model,
            "arguments": _without_secrets(target.vllm_args),
            "patches": {name: os.environ[name] for name in _PATCH_VARIABLES if name in os.environ},
            "quick": args.quick,
            "prompts": hashlib.sha256(json.dumps(list(own)).encode()).hexdigest() if own else None,
            "price_per_hour": args.price_per_hour,
        }
        chosen = workloads.select(names, own, quick=args.quick)
        results = Results(settings=settings, environment=_environment(launching=not target.url))
        if (target.out / FILE).exists():
            earlier = Results.load(target.out / FILE)
            now, then = ({**r.settings, **r.environment, "date": ""} for r in (results, earlier))
            if changed := [key for key in now if now[key] != then.get(key)]:
                raise GlmpatchError(
                    f"{target.out / FILE} was measured with other settings "
                    f"({', '.join(changed)}). Give another --out."
                )
            results = earlier
            print(f"Resuming: the runs in {target.out / FILE} are kept.")
        results.workloads |= {workload.name: str(workload) for workload in chosen}
        load.engine()  # Fail now rather than with a server up.
        return cls(target.out, chosen, args.repeats, args.price_per_hour, results)

    def remaining(self, side: Side) -> list[workloads.Workload]:
        return [
            workload
            for workload in self.chosen
            if workload.name not in side.skipped
            and len(side.runs.get(workload.name, [])) < self.repeats
        ]

    def measure(self, server: Server, side: Side) -> None:
        """Add to `side` the runs that it lacks."""
        client, todo = server.client, self.remaining(side)
        side.synthetic = server.synthetic
        width = texts.characters_per_token(client, texts.sentence)

        def run(workload: workloads.Workload) -> Run:
            seed = secrets.randbits(48)
            try:
                figures = load.measure(client, workload, workload.requests(seed, width))
            except ServerError as error:
                raise ServerError(f"Workload {workload.name}: {error}") from error
            hourly = figures["output_tokens_per_s"] * 3600
            figures["dollars_per_million_output_tokens"] = self.price_per_hour / hourly * 1e6
            return Run(seed=seed, figures=figures)

        for number, workload in enumerate(todo, 1):
            progress = f"  [{number}/{len(todo)}] {workload.name:14}"
            if client.context is not None and workload.context_needed > client.context:
                side.skipped[workload.name] = f"needs a context of {workload.context_needed:,}"
                print(f"{progress}skipped: it {side.skipped[workload.name]}")
                continue
            run(workload.shortened())  # Warm-up.
            runs = side.runs.setdefault(workload.name, [])
            while len(runs) < self.repeats:
                runs.append(run(workload))
                speed = f": {runs[-1].figures['output_tokens_per_s']:,.0f} tokens/s"
                shown = "" if self.withheld else speed
                print(f"{progress}run {len(runs)} of {self.repeats}{shown}", flush=True)
                self.save()
        if not side.runs:
            side.skipped.clear()
            raise GlmpatchError(f"No chosen workload fits a context of {client.context:,} tokens.")

    def save(self) -> None:
        if not self.withheld:
            write_json(self.out / FILE, self.results.as_json())

    def publish(self) -> None:
        """Print the tables, and write the JSON and the HTML report."""
        self.save()
        write_atomically(self.out / "report.html", report.render(self.results))
        print(tables.as_text(self.results))
        print(f"Wrote {self.out / FILE} and {self.out / 'report.html'}")


def _without_secrets(args: Sequence[str]) -> str:
    words, secret = [], False
    for word in args:
        if word.startswith("--"):
            secret = bool(re.match(r"--(api.key|hf.token)", word))
            words.append(word.partition("=")[0] if secret else word)
        elif not secret:
            words.append(word)
    return shlex.join(words)


def _environment(*, launching: bool) -> dict[str, str]:
    """This machine's versions and GPUs say nothing about a server that runs elsewhere."""
    found = {"date": time.strftime("%Y-%m-%d")}
    if launching:
        found["GPUs"] = describe_gpus()
        found["glmpatch"] = glmpatch.__version__
        for package in ("vllm", "torch", "flashinfer-python"):
            versions = [d.version for d in importlib.metadata.distributions(name=package)]
            found[package] = versions[0] if versions else "not installed"
    return found
