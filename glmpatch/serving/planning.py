"""The plan for a server, from its command."""

from pathlib import Path

from glmpatch.envs import REQUIRE
from glmpatch.errors import GlmpatchError, printable
from glmpatch.ops import OPS
from glmpatch.plan.store import read_plan
from glmpatch.serving.config import ServeConfig
from glmpatch.tuning.startup import plan_for


def plan_for_command(config: ServeConfig) -> Path | None:
    """Tunes what this server can use. It raises only if that leaves a required op to stock."""
    plan = plan_for(config.setup, OPS.keys() - config.patches | config.obstacles.keys())
    for op in (name for name in config.env.require if name in OPS):
        entries = read_plan(plan) if plan else []
        rows = [row for entry in entries if entry.key.op == op for row in entry.rows]
        if not any(row.config for row in rows):
            cause = f"the plan keeps stock: {rows[0].why_stock}" if rows else "it has no plan"
            raise GlmpatchError(f"{REQUIRE} names {op}, which will not run: {printable(cause)}")
    return plan
