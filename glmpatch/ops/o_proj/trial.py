"""o_proj, on the weights of each layer in turn."""

from dataclasses import asdict
from functools import partial
from typing import Any

from glmpatch.ops.adoption import random_input
from glmpatch.ops.choices import Choices
from glmpatch.ops.o_proj import adapter
from glmpatch.ops.testbed.compiling import Compiler, Rehearsal
from glmpatch.ops.testbed.engine import Layers
from glmpatch.ops.testbed.timing import graph_time_us
from glmpatch.ops.testbed.trial import KernelTrial
from glmpatch.plan import Config, Shape
from glmpatch_kernels.projection import cases
from glmpatch_kernels.projection.config import GemmConfig, gemm_candidates


class OutputTrial(KernelTrial):
    op, config_type, slot = "o_proj", GemmConfig, adapter.STATE

    def __init__(self, layers: Layers, compiler: Compiler) -> None:
        super().__init__(layers, compiler)
        self._linears = [layer.o_proj for layer in layers.attention]
        adapter.check_support(self._linears[0])

    @staticmethod
    def candidates(tokens: int) -> list[Config]:
        return [asdict(config) for config in gemm_candidates(tokens)]

    @staticmethod
    def rehearsal(shape: Shape, cache_format: str, tokens: int, config: Config) -> Rehearsal:
        width = shape.heads * shape.v_head
        return partial(cases.rehearse_linear, tokens, GemmConfig(**config), shape.hidden, width)

    def error(self, tokens: int, config: Config | None) -> float:
        linear = self._linears[0]
        with self.serving(config):
            return adapter.error(linear.weight.data, tokens, lambda x: linear(x)[0])

    def time_us(self, tokens: int, config: Config | None) -> float:
        x = random_input(tokens, self._linears[0].weight)
        with self.serving(config):
            return graph_time_us([partial(linear, x) for linear in self._linears])

    def least_bytes(self, tokens: int) -> float:
        return self._linears[0].weight.nbytes

    def states(self, choices: Choices[GemmConfig]) -> dict[Any, Choices[GemmConfig]]:
        return dict.fromkeys(self._linears, choices)
