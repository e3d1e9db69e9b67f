"""The plan for a server."""

import contextlib
import math
from collections.abc import Iterator

from glmpatch.envs import REQUIRE
from glmpatch.errors import GlmpatchError, printable
from glmpatch.ops import OPS
from glmpatch.plan import Entry
from glmpatch.plan.store import served_copy
from glmpatch.serving.config import ServeConfig
from glmpatch.tuning import startup


@contextlib.contextmanager
def served_plan(config: ServeConfig, limit_s: float) -> Iterator[str | None]:
    """The path of one plan for all ranks to read, or None if there is no entry."""
    entries = plan_for_command(config, limit_s)
    with served_copy(entries.values()) if entries else contextlib.nullcontext() as path:
        yield path


def plan_for_command(config: ServeConfig, limit_s: float = math.inf) -> dict[str, Entry]:
    """Tunes what this server can use. It raises only if that leaves a required op to stock."""
    ops = _usable_ops(config)
    entries = startup.entries_for(config.setup, ops, config.environ(), limit_s) if ops else {}
    for op in (name for name in config.env.require if name in OPS):
        rows = entries[op].rows if op in entries else ()
        if not any(row.config for row in rows):
            cause = f"the plan keeps stock: {rows[0].why_stock}" if rows else "it has no plan"
            raise GlmpatchError(f"{REQUIRE} names {op}, which will not run: {printable(cause)}")
    return entries


def needs_tuning(config: ServeConfig) -> bool:
    """Whether some op lacks a plan for the config's GPUs, which need not be present."""
    if not (ops := _usable_ops(config)) or not config.gpus:
        return bool(ops)
    return startup.lacks_entries(config.setup, ops, config.environ(), config.gpus[0])


def _usable_ops(config: ServeConfig) -> list[str]:
    return [op for op in OPS if op in config.patches and op not in config.unsupported]
