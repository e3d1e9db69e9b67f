"""Finds good settings one at a time: each is changed on top of the best server so far."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from glmpatch.envs import PASSING_SHARE, Env
from glmpatch.evaluation.benchmark import stock, sweep
from glmpatch.evaluation.benchmark.results import Side
from glmpatch.evaluation.benchmark.sweep import CHUNK_FLAG, DRAFTS_FLAG
from glmpatch.evaluation.optimize.collectives import COLLECTIVES
from glmpatch.evaluation.target import Target
from glmpatch.ops import OPS
from glmpatch.patches import PATCHES
from glmpatch.patches.scheduler import SCHEDULER_PATCHES
from glmpatch.patching.settings import selected

_LADDERS = {DRAFTS_FLAG: (0, 1, 2, 3, 5, 7), CHUNK_FLAG: (1024, 2048, 8192, 16384, 32768)}
# vLLM's own, which helps only where the cache is too small for the conversations.
_WINDOW_FLAG = "cache-aware-admission-window"
# A smaller gain is as likely to be noise, and is not worth leaving a default for.
_MIN_GAIN = 1.02


@dataclass(frozen=True)
class Axis:
    """The values to try for one setting. Each path is followed for as long as it gains.

    On a `ladder` the paths lead opposite ways, so one that gains rules out the other.
    `needs` is a patch that must be active for the setting to matter.
    """

    name: str
    paths: Sequence[Sequence[str]]
    ladder: bool = False
    needs: str | None = None


def axes(target: Target, asked: Mapping[str, Sequence[str]]) -> list[Axis]:
    """What the user `asked` for, or else all that the user has not set, likeliest gains first."""
    env = Env.read()
    on = {patch.name for patch in selected(PATCHES, env)}
    current = stock.served_values(target) | {"GLMPATCH": "on"} | dict(env.variables)
    current |= {patch.name: "on" if patch.name in on else "off" for patch in PATCHES}
    if asked:
        if "draft_length" in on and not stock.is_pinned(target, DRAFTS_FLAG):
            current.pop(DRAFTS_FLAG, None)  # The default varies, so every fixed number is new.
        new = {name: [[v] for v in asked[name] if v != current.get(name)] for name in asked}
        return [Axis(name, paths) for name, paths in new.items() if paths]
    values = stock.node_flags(target)
    values |= {} if stock.is_pinned(target, _WINDOW_FLAG) else {_WINDOW_FLAG: "32"}
    free = [patch.name for patch in PATCHES if patch.name not in (*env.enable, *env.disable)]
    off = [name for name in free if name not in on]
    if stock.ranks(target) == 1:
        off = [name for name in off if name not in COLLECTIVES]

    def flags(*names: str) -> list[Axis]:
        return [Axis(name, [[values[name]]]) for name in names if name in values]

    return [
        *flags(stock.EXPERTS_FLAG),
        *_ladders(target, current),
        *flags(stock.SHARDING_FLAG, stock.MQA_FLAG),
        *(Axis(name, [["on"]]) for name in off),
        *flags(stock.CONTEXT_FLAG),  # It gains only where the cache is too small.
        *_doubtful([name for name in free if name in on], env),
        *flags(_WINDOW_FLAG),
    ]


def _ladders(target: Target, current: Mapping[str, str]) -> Iterator[Axis]:
    for flag, rungs in _LADDERS.items():
        if current.get(flag, "").isdecimal() and not stock.is_pinned(target, flag):
            up = [str(rung) for rung in rungs if rung > int(current[flag])]
            down = [str(rung) for rung in reversed(rungs) if rung < int(current[flag])]
            yield Axis(flag, [up, down], ladder=True)


def _doubtful(on: Sequence[str], env: Env) -> Iterator[Axis]:
    """Of those that are on, only ops and policies can lose: the others mend vLLM or save work."""
    if PASSING_SHARE not in env.variables:
        yield Axis(PASSING_SHARE, [["0.75"]], needs="short_first")
    can_lose = {*OPS, *(patch.name for patch in SCHEDULER_PATCHES)}
    yield from (Axis(name, [["off"]], needs=name) for name in on if name in can_lose)


def climb(axis: Axis, start: Side, measure: Callable[[sweep.Point], Side | None]) -> Side:
    """The best side. `measure` gives None if a point failed, or there is no time for it."""
    best = start
    if axis.needs and not _is_active(best, axis.needs):
        return best
    for path in axis.paths:
        for value in path:
            side = measure(best.point | {axis.name: value})
            if not (side and _gains(side, best)):
                break
            switched_on = value == "on" and axis.name in sweep.PATCH_NAMES
            if switched_on and not _is_active(side, axis.name):  # Then the gain is noise.
                break
            best = side
        if axis.ladder and best is not start:
            break
    return best


def _is_active(side: Side, patch: str) -> bool:
    return side.patches is not None and patch in side.patches.at_work


def _gains(side: Side, best: Side) -> bool:
    """A server that cannot run all of the best one's workloads has no result, and does not."""
    ours, theirs = side.overall(list(best.runs)), best.overall(list(best.runs))
    return bool(ours and theirs and theirs / ours > _MIN_GAIN)
