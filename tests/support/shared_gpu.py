"""The node trial's ranks on one GPU. Each poses as a host of its own, as in `eight_ranks`."""

import os
import shlex
import sys

from support.eight_ranks import LOOPBACK_ONLY, OWN_SHARED_MEMORY

OPENER = f"{__name__}:open_trials"


def posing_python(folder):
    """A stand-in for `sys.executable`."""
    variables = LOOPBACK_ONLY | {"LOCAL_RANK": 0, "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": 1}
    command = ["env", *(f"{name}={value}" for name, value in variables.items())]
    command += [*OWN_SHARED_MEMORY, sys.executable]
    path = folder / "python"
    path.write_text(f'#!/bin/sh\nNCCL_HOSTID=rank$RANK exec {shlex.join(command)} "$@"\n')
    os.chmod(path, 0o755)
    return str(path)


def open_trials(*args, **options):
    from glmpatch.ops.testbed import ranks
    from glmpatch.tuning import trials

    ranks.ROUNDS = 48  # Each exchange waits for a time slice.
    return trials.open_trials(*args, **options)
