"""Each op beside stock vLLM's, inside a few real decoder layers with generated weights."""

import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from glmpatch.plan import OPS, Shape


@contextmanager
def open_trials(
    shape: Shape, cache_format: str, ops: Sequence[str], compile_ahead: bool = True
) -> Iterator[Mapping[str, Any]]:
    """The `Trial` of each op that covers this shape. Candidates compile while vLLM starts."""
    # Imported here because they bring in torch and vLLM, which compiling processes can do without.
    from glmpatch.ops.adoption import Declined
    from glmpatch.ops.testbed.compiling import Compiler
    from glmpatch.ops.testbed.engine import stock_layers

    classes = {op: pkgutil.resolve_name(OPS[op].trial) for op in ops}
    with Compiler() as compiler:
        for op, trial in classes.items():
            for tokens in OPS[op].tokens if compile_ahead else ():
                configs = trial.candidates(tokens)
                compiler.start(trial.rehearsal(shape, cache_format, tokens, c) for c in configs)
        with stock_layers(shape, cache_format) as layers:
            trials = {}
            for op, trial in classes.items():
                with suppress(Declined):
                    trials[op] = trial(layers, compiler)
            yield trials
