"""Applying and undoing, in this process, after vLLM has been imported."""

import gc
import importlib
import os
import sys
from dataclasses import replace

import pytest
import vllm
from vllm.utils import cache, counter, math_utils
from vllm.v1 import kv_cache_interface

import glmpatch
from glmpatch.patching import bypass, bypassed, is_applied, receipts
from glmpatch.patching.activation import activate
from glmpatch.patching.checks import IncompatibleVllmError
from glmpatch.patching.record import Target
from support.example_patches import ADD, DOUBLE, cdiv, patch

TAGGED = "support.example_patches:tagged"


@pytest.fixture(autouse=True)
def inactive():
    glmpatch.deactivate()
    with pytest.MonkeyPatch.context() as variables:
        for name in ("GLMPATCH", "GLMPATCH_ENABLE", "GLMPATCH_DISABLE"):
            variables.setenv(name, "")
        yield variables
        glmpatch.deactivate()
    glmpatch.activate()


def test_patches_of_one_target_wrap_in_order():
    activate([ADD, DOUBLE])
    assert math_utils.cdiv(7, 2) == (4 + 1) * 2
    activate([DOUBLE, ADD])
    assert math_utils.cdiv(7, b=2) == 4 * 2 + 1


def test_a_replacement_that_patches_share_wraps_once():
    activate([ADD, replace(ADD, name="also")])
    assert math_utils.cdiv(7, 2) == 5


def test_a_patch_is_bypassed_for_a_while_or_for_good():
    activate([ADD, DOUBLE, replace(DOUBLE, name="also")])
    with bypassed(["add", "double"]):
        assert math_utils.cdiv(7, 2) == 4 * 2
        with bypassed(["also"]):
            assert math_utils.cdiv(7, 2) == 4
    assert math_utils.cdiv(7, 2) == (4 + 1) * 2
    bypass("add")
    with bypassed(["add"]):
        pass
    assert math_utils.cdiv(7, 2) == 4 * 2


def test_a_second_activation_changes_nothing():
    activate([ADD])
    state = math_utils.cdiv, list(sys.meta_path), os.environ["PYTHONPATH"]
    activate([ADD])
    assert (math_utils.cdiv, sys.meta_path, os.environ["PYTHONPATH"]) == state
    assert math_utils.cdiv(7, 2) == 5


@pytest.mark.parametrize("python_path", [None, "", "/a::/b"])
def test_undo_is_exact(inactive, python_path):
    inactive.delenv("PYTHONPATH")
    if python_path is not None:
        inactive.setenv("PYTHONPATH", python_path)
    before = math_utils.cdiv, list(sys.meta_path), dict(os.environ)
    activate([ADD, DOUBLE])
    kept = math_utils.cdiv
    assert kept(7, 2) == 10
    glmpatch.deactivate()
    assert (math_utils.cdiv, sys.meta_path, dict(os.environ)) == before
    assert kept(7, 2) == 4
    assert not is_applied("add")


@pytest.mark.parametrize(("patches", "pauses"), [([ADD], True), ([], False)])
def test_collections_pause_only_while_a_patched_vllm_is_imported(
    inactive, tmp_path, patches, pauses
):
    (tmp_path / "broken.py").write_text("import gc\nraise LookupError(gc.isenabled())")
    inactive.setattr(vllm, "__path__", [str(tmp_path), *vllm.__path__])
    activate(patches)
    with pytest.raises(LookupError, match=str(not pauses)):
        importlib.import_module("vllm.broken")
    assert gc.isenabled()


def test_a_name_taken_by_from_import_follows():
    original = math_utils.cdiv
    activate([ADD])
    assert kv_cache_interface.cdiv(7, 2) == 5
    glmpatch.deactivate()
    assert kv_cache_interface.cdiv is original


def test_a_target_that_is_an_imported_name_changes_only_that_module():
    activate([patch("one", replace(cdiv("double"), module=kv_cache_interface.__name__))])
    assert (kv_cache_interface.cdiv(7, 2), math_utils.cdiv(7, 2)) == (8, 4)


def test_undo_leaves_a_later_wrapper_in_place():
    original = math_utils.cdiv
    activate([ADD])
    ours = math_utils.cdiv
    math_utils.cdiv = lambda a, b: -ours(a, b)
    try:
        glmpatch.deactivate()
        assert math_utils.cdiv(7, 2) == -4
    finally:
        math_utils.cdiv = original


def test_methods_properties_and_inherited_methods():
    before = dict(vars(counter.Counter)), dict(vars(cache.LRUCache))
    targets = [
        Target(counter.__name__, "Counter.__next__", (), TAGGED),
        Target(cache.__name__, "LRUCache.capacity", ("self",), TAGGED),
        Target(cache.__name__, "LRUCache.__len__", ("self",), "support.example_patches:add_one"),
    ]
    activate([patch("kinds", *targets)])
    assert next(counter.Counter(3)) == ("patched", 3)
    assert cache.LRUCache(5).capacity == ("patched", 5)
    assert len(cache.LRUCache(5)) == 1
    glmpatch.deactivate()
    assert (vars(counter.Counter), vars(cache.LRUCache)) == before


def test_a_static_method_stays_static():
    from vllm.sampling_params import SamplingParams

    target = Target("vllm.sampling_params", "SamplingParams.for_sampler_warmup", (), TAGGED)
    activate([patch("static", target)])
    assert SamplingParams().for_sampler_warmup()[0] == "patched"


def test_one_bad_target_stops_all_and_each_is_named():
    original = math_utils.cdiv
    moved = patch(
        "moved", replace(cdiv(), attribute="ceil_div"), replace(cdiv(), parameters=("a",))
    )
    for _ in range(2):
        with pytest.raises(IncompatibleVllmError) as error:
            activate([ADD, moved])
        assert "vllm.utils.math_utils:ceil_div is missing (patch moved)" in str(error.value)
        assert "cdiv takes (a, b), not (a)" in str(error.value)
    assert math_utils.cdiv is original
    assert glmpatch.status()["add"]["state"] == "failed"


@pytest.mark.parametrize(
    ("variables", "applied"),
    [
        ({}, ["add"]),
        ({"GLMPATCH": " OFF "}, []),
        ({"GLMPATCH": "0", "GLMPATCH_ENABLE": "double"}, []),
        ({"GLMPATCH_DISABLE": "add,"}, []),
        ({"GLMPATCH_ENABLE": "double"}, ["add", "double"]),
        ({"GLMPATCH_ENABLE": "add, double", "GLMPATCH_DISABLE": "double"}, ["add"]),
    ],
)
def test_switches(inactive, variables, applied):
    for name, value in variables.items():
        inactive.setenv(name, value)
    activate([ADD, replace(DOUBLE, default_on=False)])
    assert [name for name in ("add", "double") if is_applied(name)] == applied
    assert math_utils.cdiv(7, 2) == {0: 4, 1: 5, 2: 10}[len(applied)]


def test_status_shows_what_ran():
    activate([ADD])
    assert glmpatch.status()["add"]["targets"] == {"vllm.utils.math_utils:cdiv": "wrapped"}
    math_utils.cdiv(1, 1), math_utils.cdiv(1, 1)
    receipts.note("add", "sizes", [1, 2])
    assert glmpatch.status()["add"] == {
        "state": "applied",
        "reason": "why add",
        "remove_when": "never",
        "targets": {"vllm.utils.math_utils:cdiv": "called"},
        "chosen": ["every size"],
        "declined": [],
        "launches": {"adder": 2},
        "notes": {"sizes": [1, 2]},
    }
    receipts.withdrawn("add", "wrong on rank 3")
    entry = glmpatch.status()["add"]
    assert (entry["chosen"], entry["declined"]) == ([], ["wrong on rank 3"])
