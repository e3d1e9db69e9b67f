"""Measures servers on the chosen workloads, and keeps each run as soon as it ends."""

import argparse
import math
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from glmpatch.errors import GlmpatchError
from glmpatch.evaluation import texts
from glmpatch.evaluation.benchmark import conditions, load, report, tables, workloads
from glmpatch.evaluation.benchmark.results import FILE, HEADLINE, Patches, Results, Run, Side
from glmpatch.evaluation.benchmark.workloads import Workload
from glmpatch.evaluation.client import Client, ServerError
from glmpatch.evaluation.gate.prompts import Own
from glmpatch.evaluation.target import Server, Target
from glmpatch.host.files import write_atomically, write_json

_PRICE_PER_HOUR = 50.0
_REPEATS = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("benchmark")
    group.add_argument(
        "--workloads",
        nargs="+",
        choices=workloads.NAMES,
        metavar="NAME",
        help=f"some of: {', '.join(workloads.NAMES)}",
    )
    group.add_argument("--prompts", type=Path, metavar="FILE", help="your own prompts or chats")
    group.add_argument(
        "--concurrency",
        type=positive(int),
        default=workloads.OWN_CONCURRENCY,
        metavar="N",
        help="how many of those are sent at a time (default %(default)s)",
    )
    group.add_argument(
        "--repeats", type=positive(int), default=_REPEATS, help="runs of each (default %(default)s)"
    )
    group.add_argument("--quick", action="store_true", help="short runs, to try things out")
    group.add_argument(
        "--price-per-hour",
        type=positive(float),
        default=_PRICE_PER_HOUR,
        metavar="DOLLARS",
        help=f"of the whole server (default {_PRICE_PER_HOUR:g})",
    )


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise ValueError(text)
        return kind(text)

    return positive_number


@dataclass
class Session:
    """While `withheld`, no figure is shown or goes to results.json. `on_save` is always called."""

    out: Path
    chosen: Sequence[Workload]
    repeats: int
    price_per_hour: float
    results: Results
    withheld: bool = False
    on_save: Callable[[], None] = lambda: None
    log_name: str = "server"

    @classmethod
    def new(
        cls,
        args: argparse.Namespace,
        target: Target,
        own: Own,
        names: Sequence[str] | None,
        rival: Target | None = None,
    ) -> "Session":
        users = getattr(args, "concurrency", workloads.OWN_CONCURRENCY)
        running = [Client(each.url, each.api_key) for each in (target, rival) if each and each.url]
        served = {"server": target.url, "model": target.served_name}
        settings = (served if target.url else conditions.of_launches(target)) | {
            "running": conditions.of_running(running),
            "quick": args.quick,
            "prompts": conditions.prompts(own),
            "concurrency": users if own else None,
            "price_per_hour": args.price_per_hour,
        }
        chosen = workloads.select(names, own, quick=args.quick, users=users)
        results = Results(
            settings=settings,
            environment=conditions.environment(launching=not target.url),
            workloads={workload.name: str(workload) for workload in chosen},
        )
        return cls(target.out, chosen, args.repeats, args.price_per_hour, results)

    @classmethod
    def open(
        cls,
        args: argparse.Namespace,
        target: Target,
        own: Own,
        names: Sequence[str] | None,
        rival: Target | None = None,
    ) -> "Session":
        """Start afresh, or carry on from the results that are in the target's folder."""
        session = cls.new(args, target, own, names, rival)
        if (path := target.out / FILE).exists():
            new = session.results
            session.results = conditions.resumed(Results.load(path), new, path)
            session.results.workloads |= new.workloads
        return session

    def remaining(
        self, side: Side, goal: int | None = None, since: int = 0, beside: Side | None = None
    ) -> list[Workload]:
        """The workloads of which `side` has fewer than `goal` runs, by default `repeats`.

        Only visits after the one numbered `since` count, and with `beside` only shared ones.
        """

        def done(name: str) -> int:
            shared = {run.visit for run in (beside or side).runs.get(name, [])}
            visits = (run.visit for run in side.runs.get(name, []))
            return sum(visit in shared and (visit or 0) > since for visit in visits)

        skipped = side.skipped | (beside.skipped if beside else {})
        fitting = (workload for workload in self.chosen if workload.name not in skipped)
        return [workload for workload in fitting if done(workload.name) < (goal or self.repeats)]

    def measure(
        self,
        server: Server,
        side: Side,
        goal: int | None = None,
        since: int = 0,
        beside: tuple[Server, Side] | None = None,
    ) -> None:
        """Add to `side` the runs that it lacks. A server `beside` it takes turns with it.

        A side whose requests fail gets the error, which is raised too.
        """
        turns = [(server, side), *([beside] if beside else [])]
        other = beside[1] if beside else None
        self.results.visits += 1
        todo = self.remaining(side, goal, since, other)
        warm_ups = [workload.shortened() for workload in todo]
        runners = [self._warmed_up(*turn, warm_ups) for turn in turns]
        # A round has one run of each workload, so that all of them meet the same drift.
        while todo := self.remaining(side, goal, since, other):
            for place, workload in enumerate(todo):
                number = len(side.runs.get(workload.name, [])) + 1
                order = -1 if (number + place) % 2 else 1
                runs = [run(workload) for run in runners[::order]][::order]
                for (_, each), run in zip(turns, runs, strict=True):
                    each.runs.setdefault(workload.name, []).append(run)
                times = " against ".join(f"{tables.rounded(r.figures[HEADLINE])} ms" for r in runs)
                shown = "" if self.withheld else f": {times} a request"
                print(f"  {workload.name:14} run {number}{shown}", flush=True)
                for turn in turns:
                    _note_patches(*turn)
                self.save()

    def _warmed_up(
        self, server: Server, side: Side, warm_ups: Sequence[Workload]
    ) -> Callable[[Workload], Run]:
        """Skip the workloads that do not fit, run the others, and return what makes a run."""
        client = server.client
        side.synthetic = server.synthetic
        width = texts.characters_per_token(client, texts.sentence)

        def run(workload: Workload) -> Run:
            seed = secrets.randbits(48)
            try:
                figures = load.measure(client, workload, workload.requests(seed, width))
            except ServerError as error:
                side.error = f"Workload {workload.name}: {error}"
                raise ServerError(side.error) from error
            hourly = figures["output_tokens_per_s"] * 3600
            figures["dollars_per_million_output_tokens"] = self.price_per_hour / hourly * 1e6
            return Run(seed=seed, figures=figures, visit=self.results.visits)

        limit = client.context or math.inf
        too_long = [workload for workload in self.chosen if workload.context_needed > limit]
        if len(too_long) == len(self.chosen):
            side.error = f"No chosen workload fits a context of {limit:,} tokens."
            raise GlmpatchError(side.error)
        for workload in too_long:
            side.skipped[workload.name] = f"needs a context of {workload.context_needed:,}"
            print(f"  {workload.name:14} skipped: it {side.skipped[workload.name]}")
        for workload in warm_ups:
            if workload.name not in side.skipped:
                run(workload)
        return run

    def save(self) -> None:
        if not self.withheld:
            write_json(self.out / FILE, self.results.as_json())
        self.on_save()

    def publish(self) -> None:
        """Print the tables, and write the JSON and the HTML report."""
        self.save()
        write_atomically(self.out / "report.html", report.render(self.results))
        print(tables.as_text(self.results))
        print(f"Wrote {self.out / FILE} and {self.out / 'report.html'}")


def _note_patches(server: Server, side: Side) -> None:
    if found := server.at_work():
        side.patches = Patches(at_work=found.patches, summary=found.summary(), lines=found.lines())
