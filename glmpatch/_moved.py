"""Keeps released names working at their old places. The project itself uses the new ones."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType

from glmpatch.patching.import_hook import ImportHook

# Old place: new place, both below `glmpatch`. A package takes its modules along, and
# "module:name" is one name that has left its module, listed under the module's present path.
MOVED = {
    "atomic": "host.atomic",
    "cli:exit_code_of": "host.exits:exit_code_of",
    "flags": "serving.flags",
    "ops.projections.trial:OutputTrial": "ops.o_proj.trial:OutputTrial",
    "patches.indexer": "ops.indexer.adapter",
    "patches.kernel_records": "patches.records",
    "patches.records:INDEXER_PARAMETERS": "ops.targets:INDEXER_PARAMETERS",
    "patches.records:KERNEL_PATCHES": "patches:KERNEL_PATCHES",
    "patches.moe": "ops.moe.adapter",
    "patches.o_proj": "ops.o_proj.adapter",
    "patches.projections": "ops.projections.adapter",
    "patches.scheduler": "scheduling.binding.scheduler",
    "patches.scheduler_graphs": "scheduling.binding.graphs",
    "patches.scheduler_metrics": "scheduling.binding.metrics",
    "patches.scheduler_records": "scheduling.records",
    "patches.sparse_mla": "ops.sparse_mla.adapter",
    "plan:OPS": "ops:OPS",
    "plan:Op": "ops:Op",
    "plan:lookup": "ops.entries:lookup",
    "plan.ops": "ops",
    "plan.store:lookup": "ops.entries:lookup",
    "scheduling.binding.graphs:steering_obstacle": "scheduling.binding.obstacles:steering_obstacle",
    "scheduling.binding.scheduler:check_target": "scheduling.binding.timed_chunks:check_target",
    "serving.benchmark": "evaluation.benchmark",
    "serving.client": "evaluation.client",
    "serving.cloud": "cloud",
    "serving.demo": "evaluation.demo",
    "serving.doctor.machine:check_flashinfer": "serving.doctor.flashinfer:check_flashinfer",
    "serving.doctor.machine:check_libraries": "serving.doctor.libraries:check_libraries",
    "serving.doctor.memory": "serving.memory",
    "serving.files": "host.files",
    "serving.gate": "evaluation.gate",
    "serving.gpus": "host.gpus",
    "serving.machine": "host.gpus",
    "serving.process_group": "host.process_group",
    "serving.prompt_file": "evaluation.prompt_file",
    "serving.stored": "host.stored",
    "serving.target": "evaluation.target",
    "serving.texts": "evaluation.texts",
    "tuning:ensure_plan": "serving.planning:ensure_plan",
    "tuning.startup:ensure_plan": "serving.planning:ensure_plan",
    "tuning.trials.base": "ops.testbed.trial",
    "tuning.trials.compiling": "ops.testbed.compiling",
    "tuning.trials.engine": "ops.testbed.engine",
    "tuning.trials.indexer": "ops.indexer.trial",
    "tuning.trials.moe": "ops.moe.trial",
    "tuning.trials.projections": "ops.projections.trial",
    "tuning.trials.sparse_mla": "ops.sparse_mla.trial",
    "tuning.trials.timing": "ops.testbed.timing",
}
_ROOT = "glmpatch."


def install() -> None:
    left = {_ROOT + old.partition(":")[0] for old in MOVED if ":" in old}
    sys.meta_path[:0] = [_OldModules(), ImportHook(left, _forward_names)]


class _OldModules:
    """An entry for `sys.meta_path`."""

    def find_spec(self, name: str, *_where: object) -> ModuleSpec | None:
        if not name.startswith(_ROOT):
            return None
        parts = name.removeprefix(_ROOT).split(".")
        for length in range(len(parts), 0, -1):
            if new := MOVED.get(".".join(parts[:length])):
                loader = _Alias(".".join([_ROOT + new, *parts[length:]]))
                return ModuleSpec(name, loader)  # type: ignore[arg-type]
        return None


class _Alias:
    """Loads the new module under the old name too, so that both are one object."""

    def __init__(self, new: str) -> None:
        self._new = new

    def create_module(self, _spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(self._new)

    def get_code(self, _name: str) -> CodeType:
        """For `python -m`."""
        run = f"import runpy; runpy.run_module({self._new!r}, run_name='__main__', alter_sys=True)"
        return compile(run, self._new, "exec")


def _forward_names(module: ModuleType, run_body: Callable[[], None]) -> None:
    def forward(name: str) -> object:
        new = MOVED.get(f"{module.__name__.removeprefix(_ROOT)}:{name}")
        if new is None:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        home, _, new_name = new.partition(":")
        return getattr(importlib.import_module(_ROOT + home), new_name)

    vars(module)["__getattr__"] = forward
    run_body()
