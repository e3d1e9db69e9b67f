"""What the trials of all ops have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from glmpatch.ops.testbed.compiling import Compiler, Rehearsal
from glmpatch.ops.testbed.engine import Layers
from glmpatch.plan import Config, Shape
from glmpatch_kernels.checking import TOLERANCE


class KernelTrial(ABC):
    """A `Trial`. Its constructor raises `Declined` if the op does not cover the layers."""

    owns_layout = False
    tolerance = TOLERANCE

    def __init__(self, layers: Layers, compiler: Compiler) -> None:
        self._layers, self._compiler = layers, compiler

    @staticmethod
    @abstractmethod
    def candidates(tokens: int) -> list[Config]: ...

    @staticmethod
    @abstractmethod
    def rehearsal(shape: Shape, cache_format: str, tokens: int, config: Config) -> Rehearsal: ...

    @abstractmethod
    def error(self, tokens: int, config: Config | None) -> float:
        """Against FP32; stock's own if `config` is None."""

    @abstractmethod
    def time_us(self, tokens: int, config: Config | None) -> float: ...

    @abstractmethod
    def least_bytes(self, tokens: int) -> float:
        """What one call must read from DRAM."""

    def least_flops(self, tokens: int) -> float:
        return 0.0

    def prepare(self, cases: Sequence[tuple[int, Config]]) -> None:
        shape, cache_format = self._layers.shape, self._layers.cache_format
        self._compiler.finish(self.rehearsal(shape, cache_format, *case) for case in cases)
