"""Patches of real vLLM functions that are cheap to import and to call."""

from glmpatch.patching import receipts
from glmpatch.patching.record import Patch, Target


def patch(name, *targets, **options):
    return Patch(name, f"why {name}", targets, "never", **options)


def cdiv(factory=None):
    replacement = factory and f"{__name__}:{factory}"
    return Target("vllm.utils.math_utils", "cdiv", ("a", "b"), replacement)


def add_one(original):
    def call(*args, **kwargs):
        receipts.chosen("add", "every size")
        receipts.launched("add", "adder")
        return original(*args, **kwargs) + 1

    return call


def double(original):
    return lambda *args, **kwargs: 2 * original(*args, **kwargs)


def tagged(original):
    return lambda *args, **kwargs: ("patched", original(*args, **kwargs))


ADD = patch("add", cdiv("add_one"))
DOUBLE = patch("double", cdiv("double"))
