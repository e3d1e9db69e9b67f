"""The versions of the libraries that vLLM pins."""

from collections.abc import Iterator
from importlib import metadata

from packaging.requirements import Requirement

from glmpatch.checkpoint.findings import Finding

_PINNED = ("torch", "transformers", "flashinfer-python", "nvidia-cutlass-dsl")


def check_libraries() -> Iterator[Finding]:
    """Warns of each library that is not the version that vLLM asks for."""
    for line in (metadata.requires("vllm") if installed_version("vllm") else None) or ():
        wanted = Requirement(line)
        if wanted.name in _PINNED and not wanted.marker:
            found = installed_version(wanted.name)
            if found is None or not wanted.specifier.contains(found, prereleases=True):
                pin = f"{wanted.name}{wanted.specifier}"
                yield Finding(False, f"vLLM asks for {pin}, but found {found or 'none'}.")


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution).partition("+")[0]
    except metadata.PackageNotFoundError:
        return None
