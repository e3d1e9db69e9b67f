"""The versions of the packages that a result depends on."""

import importlib.metadata
from collections.abc import Sequence

import glmpatch

STACK = ("vllm", "torch", "triton", "flashinfer-python")


def installed_versions(packages: Sequence[str] = STACK) -> dict[str, str]:
    found = {"glmpatch": glmpatch.__version__}
    for package in packages:
        versions = [each.version for each in importlib.metadata.distributions(name=package)]
        found[package] = versions[0] if versions else "not installed"
    return found
