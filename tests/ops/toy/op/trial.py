from dataclasses import asdict
from functools import partial

from glmpatch_kernels.toy import cases, config


class ToyTrial:
    """The part of a trial that needs no GPU."""

    @staticmethod
    def candidates(tokens):
        return [asdict(config.ToyConfig(block)) for block in (64, 128)]

    @staticmethod
    def rehearsal(shape, cache_format, tokens, values):
        return partial(cases.rehearse, config.ToyConfig(**values))
