"""Measures servers on the chosen workloads, and keeps each run as soon as it ends."""

import argparse
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

from glmpatch.errors import GlmpatchError
from glmpatch.evaluation import texts
from glmpatch.evaluation.benchmark import conditions, load, replay, report, tables, workloads
from glmpatch.evaluation.benchmark.results import FILE, HEADLINE, Patches, Results, Run, Side
from glmpatch.evaluation.benchmark.workloads import Workload
from glmpatch.evaluation.client import Client, ServerError
from glmpatch.evaluation.prompt_layouts import Own
from glmpatch.evaluation.target import Server, Target
from glmpatch.host.files import write_atomically, write_json
from glmpatch.host.secrets import hide

_PRICE_PER_HOUR = 50.0
REPEATS = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("benchmark")
    group.add_argument(
        "--workloads",
        nargs="+",
        choices=workloads.NAMES,
        metavar="NAME",
        help=f"some of: {', '.join(workloads.NAMES)}",
    )
    group.add_argument("--prompts", type=Path, metavar="FILE", help="your own prompts or log")
    arrivals = group.add_mutually_exclusive_group()
    arrivals.add_argument(
        "--concurrency",
        type=positive(int),
        metavar="N",
        help=f"how many of its conversations run at a time (default: as logged, or else "
        f"{replay.CONCURRENCY})",
    )
    arrivals.add_argument(
        "--rate", type=positive(float), metavar="N", help="begin so many of them a second"
    )
    group.add_argument(
        "--duration",
        type=positive(float),
        default=replay.DURATION_S,
        metavar="SECONDS",
        help="leave out what is due later than this in a run (default %(default)g)",
    )
    group.add_argument(
        "--repeats", type=positive(int), default=REPEATS, help="runs of each (default %(default)s)"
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
    """While `withheld`, no metric is shown or goes to results.json. `on_save` is always called."""

    out: Path
    chosen: Sequence[Workload]
    repeats: int
    results: Results
    secrets: Sequence[str | None] = field(repr=False)  # to be hidden in what a server says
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
        baseline: Target | None = None,
    ) -> "Session":
        targets = [target, *([baseline] if baseline else [])]
        running = [Client(each.url, each.api_key) for each in targets if each.url]
        served = {"server": target.url, "model": target.served_name}
        chosen = workloads.select(
            names,
            own,
            quick=args.quick,
            users=args.concurrency,
            rate=args.rate,
            duration_s=args.duration,
        )
        settings = (served if target.url else conditions.of_launches(target)) | {
            "running": conditions.of_running(running),
            "quick": args.quick,
            "prompts": conditions.prompts(own),
            "concurrency": chosen[-1].concurrency if own else None,
            "pace": asdict(chosen[-1].pace) if own else None,
            "price_per_hour": args.price_per_hour,
        }
        results = Results(
            settings=settings,
            environment=conditions.environment(launching=not target.url),
            workloads={workload.name: str(workload) for workload in chosen},
        )
        secrets = [secret for each in targets for secret in each.secrets]
        return cls(target.out, chosen, args.repeats, results, secrets)

    def resume(self) -> None:
        """Carry on from the results that are in the folder, if there are any."""
        if (path := self.out / FILE).exists():
            earlier = Results.load(path)
            if conditions.can_resume(earlier, self.results, path):
                earlier.workloads |= self.results.workloads
                self.results = earlier

    def remaining(
        self, sides: Sequence[Side], repeats: int | None = None, since: int = 0
    ) -> list[Workload]:
        """The workloads with fewer runs than `repeats`, by default the session's.

        Only server runs after the one numbered `since` count, and only those of all `sides`.
        """

        def done(name: str) -> int:
            first, *others = ([run.visit for run in each.runs.get(name, [])] for each in sides)
            return sum((n or 0) > since and all(n in each for each in others) for n in first)

        fitting = (w for w in self.chosen if not any(w.name in each.skipped for each in sides))
        return [workload for workload in fitting if done(workload.name) < (repeats or self.repeats)]

    def measure(
        self, servers: Sequence[tuple[Server, Side]], repeats: int | None = None, since: int = 0
    ) -> None:
        """Add to the sides the runs that they lack. Their servers alternate.

        A side whose requests fail gets the error, which is raised too.
        """
        sides = [side for _, side in servers]
        self.results.visits += 1
        warm_ups = [workload.shortened() for workload in self.remaining(sides, repeats, since)]
        runners = [self._warmed_up(server, side, warm_ups) for server, side in servers]
        # A round has one run of each workload, so that all of them meet the same drift.
        while todo := self.remaining(sides, repeats, since):
            for place, workload in enumerate(todo):
                number = len(sides[0].runs.get(workload.name, [])) + 1
                runs = load.alternate([partial(each, workload) for each in runners], number + place)
                for (server, side), run in zip(servers, runs, strict=True):
                    side.runs.setdefault(workload.name, []).append(run)
                    side.patches = self._patches(server) or side.patches
                times = " against ".join(f"{tables.rounded(r.figures[HEADLINE])} ms" for r in runs)
                shown = "" if self.withheld else f": {times} a request"
                print(f"  {workload.name:14} run {number}{shown}", flush=True)
                self.save()

    def save(self) -> None:
        if not self.withheld:
            write_json(self.out / FILE, self.results.as_json(), private=self._is_private)
        self.on_save()

    def publish(self) -> None:
        """Print the tables, and write the JSON and the HTML report."""
        self.save()
        page = self.out / "report.html"
        write_atomically(page, report.render(self.results), private=self._is_private)
        print(tables.as_text(self.results))
        print(f"Wrote {self.out / FILE} and {page}")

    @property
    def _is_private(self) -> bool:
        """A server's error may quote the user's prompts."""
        return self.results.settings["prompts"] is not None

    def _patches(self, server: Server) -> Patches | None:
        if not (found := server.at_work()):
            return None
        summary, *lines = (hide(each, self.secrets) for each in (found.summary(), *found.lines()))
        return Patches(at_work=found.patches, summary=summary, lines=lines)

    def _warmed_up(
        self, server: Server, side: Side, warm_ups: Sequence[Workload]
    ) -> Callable[[Workload], Run]:
        """Skip the workloads that do not fit, run the others, and return what makes a run."""
        client, price = server.client, self.results.settings["price_per_hour"]
        side.synthetic = server.synthetic
        width = texts.characters_per_token(client, texts.sentence)

        def run(workload: Workload) -> Run:
            seed = random.SystemRandom().getrandbits(48)
            try:
                metrics = load.measure(client, workload, workload.requests(seed, width))
            except ServerError as error:
                side.error = hide(f"Workload {workload.name}: {error}", self.secrets)
                raise ServerError(side.error) from error
            hourly = metrics["output_tokens_per_s"] * 3600
            metrics["dollars_per_million_output_tokens"] = price / hourly * 1e6
            return Run(seed=seed, figures=metrics, visit=self.results.visits)

        limit = client.context or math.inf
        too_long = [workload for workload in self.chosen if workload.context_needed > limit]
        if len(too_long) == len(self.chosen):
            side.error = f"No chosen workload fits a context of {limit:,} tokens."
            raise GlmpatchError(side.error)
        for workload in too_long:
            side.skipped[workload.name] = f"needs a context of {workload.context_needed:,}"
            print(f"  {workload.name:14} skipped: it {side.skipped[workload.name]}")
        for workload in filter(lambda each: each.own, self.chosen):
            print(f"  {workload.name:14} {workload}")
        for workload in warm_ups:
            if workload.name not in side.skipped:
                run(workload)
        return run
