"""Puts the best settings of an op's kernels together, so that no search needs their product."""

from collections.abc import Sequence

from glmpatch.plan import Config


def _kernel(setting: str) -> str:
    """Settings of one kernel share the word before their underscore, or have no underscore."""
    prefix, underscore, _ = setting.partition("_")
    return prefix if underscore else ""


def combined(timed: Sequence[tuple[Config, float]]) -> Config:
    """The first config, with the fastest of the changes that touch only one kernel, for each."""
    base, base_us = timed[0]
    best: dict[str, tuple[float, Config]] = {}
    # One with other settings is another way to do the work, and a mix of two would be neither.
    for config, time_us in (each for each in timed if each[0].keys() == base.keys()):
        changes = {name: value for name, value in config.items() if base[name] != value}
        kernels = set(map(_kernel, changes))
        if len(kernels) == 1 and time_us < best.get(kernel := kernels.pop(), (base_us,))[0]:
            best[kernel] = time_us, changes
    return base | {name: value for _, changes in best.values() for name, value in changes.items()}
