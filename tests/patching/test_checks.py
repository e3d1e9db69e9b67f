"""Targets as found in vLLM's source."""

import gc
import re
import tomllib
from dataclasses import replace

import pytest

from glmpatch.patches import PATCHES
from glmpatch.patching import builtin
from glmpatch.patching.checks import VLLM_VERSION, IncompatibleVllmError, check_patches
from glmpatch.patching.record import Target
from glmpatch.patching.source import SourceIndex, parameter_names
from support.example_patches import cdiv, patch
from support.launching import ROOT


def test_every_patch_fits_the_installed_vllm():
    everything = [*PATCHES, builtin.LOADER, builtin.RECEIPTS]
    check_patches(everything)
    assert len({each.name for each in everything}) == len(everything)
    assert all(each.reason and each.remove_when and each.targets for each in everything)


def test_the_pin_is_the_version_that_is_checked():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert f"vllm=={VLLM_VERSION}" in project["dependencies"]


@pytest.mark.parametrize(
    ("module", "attribute", "parameters"),
    [
        ("vllm.v1.kv_cache_interface", "cdiv", ("a", "b")),  # imported from another module
        (
            "vllm.v1.core.sched.async_scheduler",
            "AsyncScheduler.schedule",
            ("self", "throttle_prefills"),
        ),  # inherited
        ("vllm.v1.worker.gpu_worker", "Worker.compile_or_warm_up_model", ("self",)),
    ],
)
def test_source_lookup(module, attribute, parameters):
    found = parameter_names(SourceIndex().find(module, attribute))
    assert found == parameters


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (Target("vllm.gone.module", "f", ()), "vllm.gone.module:f is missing"),
        (Target("absent_package", "f", ()), "absent_package:f is missing"),
        (Target("vllm.v1.worker.xpu_worker", "XPUWorker.gone", ()), "XPUWorker.gone is missing"),
        (Target("vllm.v1.worker.xpu_worker", "XPUWorker.load_model", ("x",)), "not (x)"),
        (Target("vllm.v1.worker.xpu_worker", "XPUWorker", (), "os:getcwd"), "is not a function"),
        (cdiv("gone"), "has no replacement support.example_patches:gone"),
    ],
)
def test_a_moved_target_is_named(target, message):
    with pytest.raises(IncompatibleVllmError, match=re.escape(message)):
        check_patches([patch("moved", target)])


@pytest.mark.parametrize("was_enabled", [True, False])
def test_a_failed_check_leaves_the_collector_as_it_was(was_enabled):
    (gc.enable if was_enabled else gc.disable)()
    try:
        with pytest.raises(IncompatibleVllmError):
            check_patches([replace(PATCHES[0], targets=(Target("vllm.envs", "absent", ()),))])
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()
