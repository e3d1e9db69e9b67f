"""Compares scores with the targets, and plots them."""

from collections.abc import Iterator
from pathlib import Path

from bench.scheduler.workloads import DRAFT_SETTINGS, LARGEST, RATES, RIVALS, STEERED, TARGET_S

Scores = dict[str, dict[str, dict[str, float]]]
"""By setting's name, then load, then figure."""

_PLOTTED = {
    **dict.fromkeys(RATES, "within_limits"),
    "lone": "ttft_max_ms",
    **{f"drafts_b{requests}": "output_tokens_per_s" for requests in (1, 4, 16)},
    **{f"turns_b{requests}": "steered_percent" for requests in (1, 4, 16)},
}
_LABELS = {
    "within_limits": "requests within the limits",
    "ttft_max_ms": "first token, ms (less is better)",
    "output_tokens_per_s": "output tokens a second",
    "steered_percent": "draft_length's speed, as % of that setting's",
}


def verdicts(scores: Scores) -> Iterator[str]:
    """A line for each target whose settings have all been run."""
    ours = scores.get(STEERED.name, {})
    for load in filter(ours.__contains__, RATES):
        if all(rival.name in scores for rival in RIVALS):
            stock = (each for name, each in scores.items() if name.startswith("stock"))
            best = max((each[load] for each in stock if load in each), key=rank)
            for figure, least in (("within_limits", 1.2), ("output_tokens_per_s", 0.95)):
                ratio = ours[load][figure] / max(best[figure], 1)
                yield _line(f"{load}: {figure} over the best stock setting's", ratio, least)
        ratio = ours[load]["itl_p99_ms"] / 1e3 / TARGET_S
        yield _line(f"{load}: p99 inter-token time over its target", ratio, most=1.15)
    if ours and LARGEST.name in scores:
        ratio = ours["lone"]["ttft_max_ms"] / scores[LARGEST.name]["lone"]["ttft_max_ms"]
        yield _line("lone: first-token time over the largest chunk's", ratio, most=1.03)
    for acceptance, least in (("published", 0.97), ("collapsed", 1.3)):
        *fixed, steered = (
            scores.get(each.name, {}) for each in DRAFT_SETTINGS if each.acceptance == acceptance
        )
        for load in fixed[0]:
            what = f"{load}, {acceptance} acceptance: speed over the best fixed length run"
            if not all(load in each for each in fixed):
                continue
            if load in steered:
                best_speed = max(each[load]["output_tokens_per_s"] for each in fixed)
                yield _line(what, steered[load]["output_tokens_per_s"] / best_speed, least)
            elif load.startswith("turns"):
                yield _line(what, min(each[load]["steered_percent"] for each in fixed) / 100, least)


def rank(mixed: dict[str, float]) -> tuple[float, float]:
    """Higher is better: requests within the limits, then the slowest first token."""
    return mixed["within_limits"], -mixed["ttft_max_ms"]


def _line(what: str, ratio: float, least: float = 0, most: float = float("inf")) -> str:
    bound = f"at least {least}" if least else f"at most {most}"
    return f"{'met   ' if least <= ratio <= most else 'MISSED'} {what}: {ratio:.3f} ({bound})"


def plot(scores: Scores, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    loads = [load for load in _PLOTTED if any(load in each for each in scores.values())]
    figure = Figure(figsize=(9, 2.6 * len(loads)), layout="constrained")
    figure.suptitle(title)
    for axes, load in zip(figure.subplots(len(loads), squeeze=False)[:, 0], loads, strict=True):
        values = {name: each[load][_PLOTTED[load]] for name, each in scores.items() if load in each}
        ours = [load.startswith("turns") or not name.startswith("stock") for name in values]
        colours = ["tab:blue" if each else "tab:gray" for each in ours]
        axes.bar_label(axes.barh(list(values), list(values.values()), color=colours), fmt="%.0f")
        axes.margins(x=0.1)  # room for the labels
        axes.set_xlabel(f"{load}: {_LABELS[_PLOTTED[load]]}")
    figure.savefig(path)
