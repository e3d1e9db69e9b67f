"""The variables, as glmpatch reads them."""

import pytest

from glmpatch.envs import Env
from glmpatch.errors import GlmpatchError


@pytest.mark.parametrize(("word", "value"), [("", None), (" ", None), ("0", False), ("On", True)])
def test_the_fallback_may_be_left_open(word, value):
    assert Env.read({"GLMPATCH_FALLBACK": word}).fallback is value


@pytest.mark.parametrize(
    ("name", "text"),
    [("GLMPATCH", "maybe"), ("GLMPATCH_DOCTOR", "2")]
    + [("GLMPATCH_PASSING_SHARE", text) for text in ("0", "1", "nan", "half")],
)
def test_a_bad_value_is_refused_by_name(name, text):
    with pytest.raises(GlmpatchError, match=f"{name} must be"):
        Env.read({name: text})


def test_another_programs_dry_run_stops_no_import():
    env = Env.read({"DRY_RUN": "client"})
    with pytest.raises(GlmpatchError, match="DRY_RUN must be"):
        assert env.dry_run


def test_a_derived_environment_reaches_a_child():
    env = Env.read({"GLMPATCH_DISABLE": "moe o_proj", "GLMPATCH_REQUIRE": "indexer", "HOME": "/h"})
    child = Env.read(env.without(["moe", "padding"]).stock().variables)
    assert (child.disable, child.require) == (("moe", "o_proj", "padding"), ())
    assert not child.patching
    assert child.variables["HOME"] == "/h"
    assert env.patching
