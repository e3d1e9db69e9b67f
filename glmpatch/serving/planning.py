"""The plan for a server, from its command."""

import os
from collections.abc import Sequence
from pathlib import Path

from glmpatch.errors import GlmpatchError, printable
from glmpatch.ops import OPS
from glmpatch.plan.store import read_plan
from glmpatch.serving.arguments import ServeCommand
from glmpatch.serving.environment import REQUIRE
from glmpatch.serving.obstacles import argument_obstacles
from glmpatch.tuning.startup import plan_for, report_no_plan


def plan_for_command(command: ServeCommand, required: Sequence[str] = ()) -> Path | None:
    """Tunes what this server can use. It raises only if that leaves a `required` op to stock."""
    plan = None
    try:
        setup, idle = command.setup, argument_obstacles(command, os.environ)
    except GlmpatchError as error:
        report_no_plan(error)
    else:
        plan = plan_for(setup, idle)
    for op in (name for name in required if name in OPS):
        entries = read_plan(plan) if plan else []
        rows = [row for entry in entries if entry.key.op == op for row in entry.rows]
        if not any(row.config for row in rows):
            cause = f"the plan keeps stock: {rows[0].why_stock}" if rows else "it has no plan"
            raise GlmpatchError(f"{REQUIRE} names {op}, which will not run: {printable(cause)}")
    return plan


def ensure_plan(model_folder: Path, vllm_argv: Sequence[str]) -> Path | None:
    """`plan_for_command`, for a command that is only known as words."""
    return plan_for_command(ServeCommand.from_words(model_folder, vllm_argv))
