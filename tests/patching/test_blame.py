"""Who is held to be at fault for an exception, through the launcher's own channel."""

import contextlib

import pytest

from glmpatch import envs
from glmpatch.patching import blame
from glmpatch.serving.registry import registered
from glmpatch.serving.watch import Watch


@pytest.fixture
def watch(monkeypatch):
    with registered(port=None, cluster=None, writers=[], patches=[]) as own:
        monkeypatch.setenv(envs.RECEIPTS, own.node.name)
        monkeypatch.setattr(blame, "is_applied", lambda name: name == "moe")
        own.listener = (watch := Watch(own.enter)).take
        yield watch


def function_of(module, body):
    exec(f"def call(inner=None): {body}", names := {"__name__": module})
    return names["call"]


def failure(watch, action):
    with pytest.raises(ValueError):
        blame.warming_up(action)()
    return watch.ended(1)


def test_the_innermost_counts_also_as_the_cause_of_another_error(watch):
    def nested():
        try:
            with blame.on("outer", "checking"), blame.on("inner", "replaying"):
                raise KeyError("x")
        except KeyError as error:
            raise ValueError from error

    found = failure(watch, nested)
    assert (found.patches, found.cause) == (("inner",), "KeyError: 'x' (while replaying)")


def test_an_engine_that_is_its_own_worker_keeps_the_blame_of_a_broken_capture(watch):
    def capture():
        try:
            with blame.on("inner", "capturing its graphs"):
                raise KeyError("x")
        finally:
            raise ValueError("the capture was invalidated")

    with pytest.raises(ValueError):
        blame.starting_the_engine(blame.warming_up(blame.capturing(capture)))()
    assert watch.ended(1).patches == ("inner",)


def test_an_error_that_the_patch_has_handled_is_not_held_against_it(watch):
    def handled():
        with contextlib.suppress(KeyError), blame.on("inner", "replaying"):
            raise KeyError
        raise ValueError

    assert failure(watch, handled).patches == ()


@pytest.mark.parametrize(("raiser", "patches"), [("torch.nn", ("moe",)), ("vllm.layer", ())])
def test_a_patch_answers_for_its_own_code_but_not_for_vllms(watch, raiser, patches):
    ours = function_of("glmpatch.ops.moe.adapter", "inner()")
    assert failure(watch, lambda: ours(function_of(raiser, "raise ValueError"))).patches == patches


def test_without_a_launcher_nothing_happens(monkeypatch):
    monkeypatch.setenv(envs.RECEIPTS, "glmpatch-that-has-ended")
    with pytest.raises(ValueError), blame.on("moe", "checking"):
        raise ValueError
    assert not blame.tell({})
