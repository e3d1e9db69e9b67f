"""The report's plots, as SVG. Importing this needs matplotlib."""

import io
from collections import defaultdict
from collections.abc import Iterator

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from glmpatch.evaluation.benchmark.results import HEADLINE, Comparison, Results
from glmpatch.evaluation.benchmark.sweep import CHUNK_FLAG
from glmpatch.evaluation.benchmark.tables import MEAN, WHOLE, rounded
from glmpatch.evaluation.benchmark.workloads import LONG_PREFILLS

_STYLE = {
    "text.parse_math": False,  # Names come from users, and a dollar sign is not TeX.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
}
_COLOURS = {"better": "#14693a", "worse": "#b3261e", "unclear": "#6b7280"}


def draw(results: Results) -> list[tuple[str, str]]:
    """Return each plot's caption and SVG."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type, unused-ignore]
        figures = [*_knee(results)]
        for name, comparison in results.comparisons().items():
            caption = f"{name} against {results.sides[name].baseline}. Right of 1 is better."
            figures.append((caption, _ratios(comparison)))
        figures += _levels(results)
        return [(caption, _svg(figure)) for caption, figure in figures]


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg")
    return text.getvalue()


def _knee(results: Results) -> Iterator[tuple[str, Figure]]:
    found = defaultdict(list)
    for side in results.sides.values():
        ttft, itl = (side.median(LONG_PREFILLS, name) for name in ("ttft_p50_ms", "itl_p99_ms"))
        if CHUNK_FLAG in side.point and ttft and itl and not side.error:
            others = [f"{name}={value}" for name, value in side.point.items() if name != CHUNK_FLAG]
            label = " ".join(["baseline" if side.is_baseline else "measured", *others])
            found[label].append((int(side.point[CHUNK_FLAG]), itl, ttft))
    if curves := {label: curve for label, curve in found.items() if len(curve) > 1}:
        figure = Figure(figsize=(10, 4.5))
        axes = figure.subplots()
        for label, curve in curves.items():
            chunks, itls, ttfts = zip(*sorted(curve), strict=True)
            axes.plot(itls, ttfts, "o-", label=label)
            for chunk, itl, ttft in zip(chunks, itls, ttfts, strict=True):
                axes.annotate(f"{chunk:,}", (itl, ttft), xytext=(6, 6), textcoords="offset points")
        axes.set(xlabel="ITL p99 of the running streams, ms", ylabel="TTFT of a long prompt, ms")
        axes.margins(0.1)
        if len(curves) > 1:
            axes.legend(frameon=False)
        yield "Chunk size trades TTFT against ITL. The knee is nearest the lower left.", figure


def _ratios(comparison: Comparison) -> Figure:
    rows = comparison.workloads | {MEAN: comparison.geometric_mean}
    figure = Figure(figsize=(10, 0.9 + 0.3 * len(rows)))
    panels = figure.subplots(1, len(WHOLE), sharex=True, sharey=True)
    # The interval of a few runs can be very wide, and is cut off rather than squeeze the others.
    centres = [1, *(row[name].median for row in rows.values() for name in WHOLE if name in row)]
    limits = (min(centres) / 1.25, max(centres) * 1.25)
    for axes, name in zip(panels, WHOLE, strict=True):
        for place, row in enumerate(rows.values()):
            if ratio := row.get(name):
                axes.hlines(place, ratio.low, ratio.high, color=_COLOURS[ratio.verdict])
                axes.plot(ratio.median, place, "o", color=_COLOURS[ratio.verdict])
        axes.axvline(1, color="grey", linewidth=1)
        axes.set(title=WHOLE[name], xlim=limits, ylim=(len(rows) - 0.5, -0.5))
        axes.set_yticks(range(len(rows)), list(rows))
    return figure


def _levels(results: Results) -> Iterator[tuple[str, Figure]]:
    sides = {name: side for name, side in results.sides.items() if any(side.runs.values())}
    names = list(dict.fromkeys(workload for side in sides.values() for workload in side.runs))
    if not sides:
        return
    figure = Figure(figsize=(10, 1 + (0.25 + 0.18 * len(sides)) * len(names) + 0.22 * len(sides)))
    labels = {
        HEADLINE: "Mean latency, ms (less is better)",
        "output_tokens_per_s": "Output tokens/s (more is better)",
    }
    height = 0.8 / len(sides)
    for axes, (name, label) in zip(figure.subplots(1, 2, sharey=True), labels.items(), strict=True):
        for offset, (side_name, side) in enumerate(sides.items()):
            places = np.arange(len(names)) - 0.4 + (offset + 0.5) * height
            medians = [side.median(workload, name) for workload in names]
            bars = axes.barh(places, [median or 0 for median in medians], height, label=side_name)
            axes.bar_label(bars, list(map(rounded, medians)), padding=3, fontsize=8)
        axes.margins(x=0.12)
        axes.set(xlabel=label, ylim=(len(names) - 0.5, -0.5))
        axes.set_yticks(range(len(names)), names)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper left", frameon=False)
    yield "Latency and throughput, medians of the runs.", figure
