"""The results as tables and notes, for the terminal and the HTML report alike."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from glmpatch.errors import printable
from glmpatch.evaluation.benchmark import sweep
from glmpatch.evaluation.benchmark.intervals import Ratio
from glmpatch.evaluation.benchmark.load import PERCENTILES
from glmpatch.evaluation.benchmark.results import HEADLINE, RISK, Comparison, Results, Side

MEAN = "geometric mean"
WHOLE = {
    HEADLINE: "Latency mean",
    "latency_p50_ms": "Latency p50",
    "latency_p99_ms": "Latency p99",
    "output_tokens_per_s": "Throughput",
}
_PARTS = {"ttft_p50_ms": "TTFT p50", "tpot_p50_ms": "TPOT p50", "itl_p99_ms": "ITL p99"}
_LEVELS = {
    HEADLINE: "Latency mean ms",
    "latency_p50_ms": "p50 ms",
    "latency_p99_ms": "p99 ms",
    "output_tokens_per_s": "Output tok/s",
    "total_tokens_per_s": "Total tok/s",
    "dollars_per_million_output_tokens": "$/M output",
}
_LATENCIES = ("ttft", "tpot", "itl")
_COUNTED = {
    "acceptance_length": ("MTP tok/step", "{:.2f}"),
    "prefix_cache_hit_rate": ("Cache hits", "{:.0%}"),
}


@dataclass(frozen=True)
class Cell:
    text: str
    verdict: str = ""


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[Cell]]


def headlines(results: Results) -> Iterator[Cell]:
    """What each comparison shows about whole requests, in a sentence."""
    for name, comparison in results.comparisons().items():
        baseline, ratio = results.sides[name].baseline, comparison.geometric_mean.get(HEADLINE)
        if any(each.stock_with_itself for each in comparison.geometric_mean.values()):
            yield Cell(
                f"No patch was active in {name}, so this compares stock vLLM with itself. "
                "It shows no gain."
            )
        elif ratio is None:
            yield Cell(f"The latency of whole requests was not recorded for {baseline}.")
        else:
            word = {"better": "is faster than", "worse": "is slower than"}.get(ratio.verdict)
            yield Cell(
                f"{name} {word or 'shows no clear difference from'} {baseline}: "
                f"{_ratio(ratio).text} the speed, by the mean latency of whole requests.",
                ratio.verdict,
            )


def ratio_tables(results: Results) -> Iterator[Table]:
    for name, comparison in results.comparisons().items():
        ratios = comparison.workloads | {MEAN: comparison.geometric_mean}
        bounds = "range over the runs" if _overall(comparison).method == "range" else "interval"
        for title, metrics in (
            (f"{name} against {results.sides[name].baseline}: times better ({bounds})", WHOLE),
            ("The same, within a request", _PARTS),
        ):
            rows = [
                [Cell(label), *(_ratio(row.get(metric)) for metric in metrics)]
                for label, row in ratios.items()
            ]
            yield Table(title, ["Workload", *metrics.values()], rows)


def side_tables(results: Results) -> Iterator[Table]:
    parts = [f"{name.upper()} ms" for name in _LATENCIES] + [t for t, _ in _COUNTED.values()]
    percentiles = " / ".join(f"p{percentile}" for percentile in PERCENTILES)
    for name, side in results.sides.items():
        if names := [workload for workload, runs in side.runs.items() if runs]:
            rows = [[w, str(len(side.runs[w])), *_levels(side, [w])] for w in names]
            rows.append([MEAN, "", *_levels(side, names)])
            header = ["Workload", "Runs", *_LEVELS.values()]
            yield _table(f"{name}: whole requests, medians of the runs", header, rows)
            rows = [_parts(side, workload) for workload in names]
            yield _table(f"The same, within a request: {percentiles}", ["Workload", *parts], rows)


def overview(results: Results) -> Iterator[Table]:
    yield from _servers("Whole requests, geometric mean of the workloads", results.sides)


def search_tables(results: Results) -> Iterator[Table]:
    yield from _servers("The search, in order: rough figures that only guide it", results.search)


def notes(results: Results) -> Iterator[str]:
    if results.gate:
        yield results.gate
    if any(side.synthetic for side in results.sides.values()):
        yield "The weights are synthetic: these figures do not predict the real model's."
    if results.settings.get("quick"):
        yield "This was a --quick run: so few and such short requests give only rough figures."
    for name, comparison in results.comparisons().items():
        yield f"{name}: {_method(_overall(comparison))}"
        for metric, loss in (
            (HEADLINE, "slower requests"),
            ("output_tokens_per_s", "less throughput"),
        ):
            if lost := [
                f"{workload} ({ratio.median:.2f}x)"
                for workload, row in comparison.workloads.items()
                if (ratio := row.get(metric)) and ratio.verdict == "worse"
            ]:
                yield f"{name} had {loss} than its baseline in: {', '.join(lost)}."
    if sum(not side.is_baseline for side in results.sides.values()) > 1:
        yield "The points ran one after another, so the drift between any two of them is unknown."
    for name, side in (results.search | results.sides).items():
        if side.error:
            yield f"{name} FAILED: {side.error}"
    for name, side in results.sides.items():
        for workload, reason in side.skipped.items():
            yield f"{name} skipped {workload}: it {reason}."


def patches(results: Results) -> dict[str, list[str]]:
    """For each measured server, what was active in it, and why the rest was not."""
    found = {}
    for name, side in results.sides.items():
        if side.patches:
            details = [] if side.is_baseline and side.is_stock else side.patches.lines
            found[name] = list(dict.fromkeys([side.patches.summary, *details]))
        elif side.runs:
            found[name] = ["unknown: its receipts were not at hand"]
    return found


def conditions(results: Results) -> dict[str, str]:
    """What the metrics hold for. Those that are not known or not set are left out."""
    settings = results.settings
    price = settings.get("price_per_hour")
    variables = (settings.get("patches") or {}) | (settings.get("variables") or {})
    facts = {
        "server": settings.get("server"),
        "vLLM arguments": settings.get("arguments"),
        "variables": " ".join(f"{name}={value}" for name, value in variables.items()),
        "price": price and f"${price:,.2f} an hour",
    }
    for name, side in results.sides.items():
        if not all(word in name for word in sweep.arguments(side.point)):
            facts["published settings"] = " ".join(sweep.arguments(side.point))
    return {name: str(fact) for name, fact in (facts | results.environment).items() if fact}


def as_text(results: Results) -> str:
    """The conclusion comes last, where a terminal leaves it in view."""
    lines = []
    kinds = (search_tables, side_tables, overview, ratio_tables)
    for table in (table for kind in kinds for table in kind(results)):
        rows = [table.header, *([printable(cell.text) for cell in row] for row in table.rows)]
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines += ["", printable(table.title)]
        lines += ["  ".join([r[0].ljust(first), *map(str.rjust, r[1:], widths)]) for r in rows]
    remarks = [""]
    for name, (summary, *details) in patches(results).items():
        remarks += [f"Active in {name}: {summary}", *(f"  {line}" for line in details)]
    remarks += ["", *notes(results), *(cell.text for cell in headlines(results)), *results.outcome]
    return "\n".join(
        lines + [printable(line, 600) for text in remarks for line in text.split("\n")]
    )


def rounded(value: float | None) -> str:
    """Three significant digits, or all those before the point."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _table(title: str, header: list[str], rows: Sequence[Sequence[str]]) -> Table:
    return Table(title, header, [list(map(Cell, row)) for row in rows])


def _servers(title: str, sides: Mapping[str, Side]) -> Iterator[Table]:
    """Over the workloads that all of them ran, so that the rows can be compared."""
    sound = [side for side in sides.values() if side.runs and not side.error]
    if sound:
        common = [name for name in sound[0].runs if all(name in side.runs for side in sound)]
        rows = [
            [name, *_levels(side, [] if side.error else common)] for name, side in sides.items()
        ]
        yield _table(title, ["Server", *_LEVELS.values()], rows)


def _levels(side: Side, workloads: Sequence[str]) -> list[str]:
    return [rounded(side.overall(workloads, metric)) for metric in _LEVELS]


def _parts(side: Side, workload: str) -> list[str]:
    def cell(metric: str, form: str | None = None) -> str:
        value = side.median(workload, metric)
        return form.format(value) if form and value is not None else rounded(value)

    return [
        workload,
        *(" / ".join(cell(f"{name}_p{p}_ms") for p in PERCENTILES) for name in _LATENCIES),
        *(cell(metric, form) for metric, (_, form) in _COUNTED.items()),
    ]


def _overall(comparison: Comparison) -> Ratio:
    return next(iter(comparison.geometric_mean.values()))


def _method(ratio: Ratio) -> str:
    interval = f"The headline has a {1 - RISK:.0%} confidence interval"
    if ratio.method == "alternated":
        return f"it alternated with its baseline, run by run. {interval}."
    if ratio.method == "bracketed":
        return (
            f"its baseline ran before and after it, and drifted by {ratio.drift:.1%}. "
            f"{interval}, widened for that."
        )
    return (
        "the drift is unknown, so no difference is called. That takes two runs or more, with a "
        "baseline that alternates with it or runs before and after it."
    )


def _ratio(ratio: Ratio | None) -> Cell:
    if ratio is None:
        return Cell("-")
    bounds = "one run" if ratio.low == ratio.high else f"{ratio.low:.2f}-{ratio.high:.2f}"
    return Cell(f"{ratio.median:.2f}x ({'wide' if ratio.high > 100 else bounds})", ratio.verdict)
