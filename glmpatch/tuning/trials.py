"""Each op beside stock vLLM's, inside a few real decoder layers with generated weights."""

import functools
import itertools
import os
import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from glmpatch.ops import OPS
from glmpatch.patching.patcher import Patcher
from glmpatch.plan import Config, Shape

WHOLE_LAYERS = "layers"
"""Among the trials, that of whole layers. It has only `time_us`, with a config for each op."""


@contextmanager
def open_trials(
    shape: Shape,
    cache_format: str,
    ops: Sequence[str],
    compile_ahead: bool = True,
    backends: Mapping[str, str] | None = None,
    ranks: int = 1,
) -> Iterator[Mapping[str, Any]]:
    """The `KernelTrial` of each op that supports this shape, and the trial of whole layers.

    Candidates compile while vLLM starts. Each of several `ranks` is a process that calls this.
    """
    # Imported here because they bring in torch and vLLM, which compiling processes can do without.
    from glmpatch.ops.adoption import Declined
    from glmpatch.ops.testbed.compiling import Compiler
    from glmpatch.ops.testbed.engine import stock_layers
    from glmpatch.ops.testbed.whole_layers import WholeLayers

    with Compiler(is_idle=ranks > 1 and os.environ["RANK"] != "0") as compiler:
        for op in ops if compile_ahead else ():
            compiler.start(rehearsals(op, shape, cache_format))
        with stock_layers(shape, cache_format, backends, ranks) as layers:
            # The layers were loaded unpatched, so an adapter passes on to stock until it is given
            # a state.
            adapters = Patcher([op.patch for op in OPS.values()])
            adapters.install()

            @functools.cache
            def trial_of(op: str) -> Any:
                return pkgutil.resolve_name(OPS[op].trial)(layers, compiler)

            trials = {WHOLE_LAYERS: WholeLayers(layers, trial_of)}
            for op in ops:
                with suppress(Declined):
                    trials[op] = trial_of(op)
            try:
                yield trials
            finally:
                adapters.undo()


def likeliest_first(
    counts: Sequence[int], candidates: Sequence[Sequence[Config]]
) -> list[tuple[int, Config]]:
    """Every count's first candidate, then every second one, so that a cut falls evenly.

    The counts ascend, which puts those of every decode step before those of prompts.
    """
    return [
        (tokens, config)
        for configs in itertools.zip_longest(*candidates)
        for tokens, config in zip(counts, configs, strict=True)
        if config is not None
    ]


def rehearsals(op: str, shape: Shape, cache_format: str) -> list[functools.partial[None]]:
    """Calls that compile every candidate that tuning tries, for the chip that `arch` names."""
    trial = pkgutil.resolve_name(OPS[op].trial)
    counts = OPS[op].tokens
    cases = likeliest_first(counts, [trial.candidates(tokens) for tokens in counts])
    return [trial.rehearsal(shape, cache_format, *case) for case in cases]
