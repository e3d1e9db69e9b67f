"""The results as tables and notes, for the terminal and the HTML report alike."""

from collections.abc import Iterator
from dataclasses import dataclass

from glmpatch.errors import printable
from glmpatch.evaluation.benchmark.load import PERCENTILES
from glmpatch.evaluation.benchmark.results import COMPARED, Ratio, Results, Side

TITLES = {
    "output_tokens_per_s": "Throughput",
    "tpot_p50_ms": "TPOT p50",
    "ttft_p50_ms": "TTFT p50",
    "itl_p99_ms": "ITL p99",
}
_LATENCIES = ("ttft", "tpot", "itl")
_OTHERS = {
    "output_tokens_per_s": ("Output tok/s", "{:,.0f}"),
    "total_tokens_per_s": ("Total tok/s", "{:,.0f}"),
    "acceptance_length": ("MTP tok/step", "{:.2f}"),
    "prefix_cache_hit_rate": ("Cache hits", "{:.0%}"),
    "dollars_per_million_output_tokens": ("$/M output", "{:,.2f}"),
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


def ratio_tables(results: Results) -> Iterator[Table]:
    for name, comparison in results.comparisons().items():
        ratios = comparison.workloads | {"geometric mean": comparison.geometric_mean}
        yield Table(
            f"{name} against {results.sides[name].baseline}: times better (range over the runs)",
            ["Workload", *(TITLES[figure] for figure in COMPARED)],
            [
                [Cell(label), *(_ratio(row.get(f)) for f in COMPARED)]
                for label, row in ratios.items()
            ],
        )


def side_tables(results: Results) -> Iterator[Table]:
    header = ["Workload", "Runs", *(f"{name.upper()} ms" for name in _LATENCIES)]
    header += [title for title, _ in _OTHERS.values()]
    percentiles = " / ".join(f"p{percentile}" for percentile in PERCENTILES)
    for name, side in results.sides.items():
        texts = (_row(side, workload) for workload, runs in side.runs.items() if runs)
        if rows := [list(map(Cell, row)) for row in texts]:
            yield Table(f"{name}: medians of the runs; latencies are {percentiles}", header, rows)


def notes(results: Results) -> Iterator[str]:
    if results.gate:
        yield results.gate
    if any(side.synthetic for side in results.sides.values()):
        yield "The weights are synthetic: these figures do not predict the real model's."
    if results.settings.get("quick"):
        yield "This was a --quick run: so few and such short requests give only rough figures."
    for name, comparison in results.comparisons().items():
        if slower := [
            f"{workload} ({ratio.median:.2f}x)"
            for workload, row in comparison.workloads.items()
            if (ratio := row.get("output_tokens_per_s")) and ratio.verdict == "worse"
        ]:
            yield f"{name} had less throughput than its baseline in: {', '.join(slower)}."
    for name, side in results.sides.items():
        if side.error:
            yield f"{name} FAILED: {side.error}"
        for workload, reason in side.skipped.items():
            yield f"{name} skipped {workload}: it {reason}."


def conditions(results: Results) -> dict[str, str]:
    """What the figures hold for. Those that are not known or not set are left out."""
    settings = results.settings
    price, patches = settings.get("price_per_hour"), settings.get("patches") or {}
    facts = {
        "server": settings.get("server"),
        "vLLM arguments": settings.get("arguments"),
        "variables": " ".join(f"{name}={value}" for name, value in patches.items()),
        "price": price and f"${price:,.2f} an hour",
    }
    return {name: str(fact) for name, fact in (facts | results.environment).items() if fact}


def as_text(results: Results) -> str:
    lines = []
    for table in (*side_tables(results), *ratio_tables(results)):
        rows = [table.header, *([printable(cell.text) for cell in row] for row in table.rows)]
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines += ["", printable(table.title)]
        lines += ["  ".join([r[0].ljust(first), *map(str.rjust, r[1:], widths)]) for r in rows]
    remarks = (printable(line, 600) for note in notes(results) for line in note.split("\n"))
    return "\n".join([*lines, "", *remarks])


def rounded(value: float | None) -> str:
    """Three significant digits, or all those before the point."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _row(side: Side, workload: str) -> list[str]:
    def cell(figure: str, form: str | None = None) -> str:
        value = side.median(workload, figure)
        return form.format(value) if form and value is not None else rounded(value)

    return [
        workload,
        str(len(side.runs[workload])),
        *(" / ".join(cell(f"{name}_p{p}_ms") for p in PERCENTILES) for name in _LATENCIES),
        *(cell(figure, form) for figure, (_, form) in _OTHERS.items()),
    ]


def _ratio(ratio: Ratio | None) -> Cell:
    if ratio is None:
        return Cell("-")
    spread = "one run" if ratio.low == ratio.high else f"{ratio.low:.2f}-{ratio.high:.2f}"
    return Cell(f"{ratio.median:.2f}x ({spread})", ratio.verdict)
