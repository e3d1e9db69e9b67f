"""Seeded random values that stored and generated weights have in common."""

import zlib
from collections.abc import Mapping
from statistics import NormalDist

import torch

from glmpatch.checkpoint import nvfp4

# GLM-5.2's router bias lies between 6.82 and 7.06, where BF16 has only eight values.
_BIAS_CENTRE = 6.94
# The sigmoid score with which an expert of the central bias just makes the top k.
_THRESHOLD = 0.75
# Calibrated maxima: of a normalised hidden state, of SwiGLU's output, of queries and latents.
_INPUT_AMAX, _SWIGLU_AMAX = 8.0, 32.0
_CACHE_AMAX = {"q_scale": 24.0, "k_scale": 12.0}


class Draws:
    """One random stream per name, so that a tensor does not depend on which others exist.

    `twins` maps the start of a name to that of another, whose stream it shares.
    """

    def __init__(
        self, seed: int, device: torch.device, twins: Mapping[str, str] | None = None
    ) -> None:
        self._twins = twins or {}
        self.device = device
        self._seed = seed
        self._generator = torch.Generator(device)

    def stream(self, name: str) -> torch.Generator:
        """The generator, rewound to the start of that name's stream."""
        for start, twin in self._twins.items():
            name = name.replace(start, twin)
        return self._generator.manual_seed(zlib.crc32(f"{self._seed}/{name}".encode()))

    def normal(self, name: str, *shape: int) -> torch.Tensor:
        """FP32, mean 0 and variance 1."""
        return self._empty(shape).normal_(generator=self.stream(name))

    def uniform(self, name: str, low: float, high: float, *shape: int) -> torch.Tensor:
        """FP32, between `low` and `high`."""
        return self._empty(shape).uniform_(low, high, generator=self.stream(name))

    def norm_weight(self, name: str, size: int) -> torch.Tensor:
        """FP32 [size]. Not all ones, so that a norm which skips its weight shows."""
        return self.uniform(name, 0.85, 1.15, size)

    def input_scales(self, name: str, count: int, *, after_swiglu: bool) -> torch.Tensor:
        """FP32 [count]: NVFP4 activation scales that clip nothing."""
        amax = _SWIGLU_AMAX if after_swiglu else _INPUT_AMAX
        return self.uniform(name, amax, 1.5 * amax, count) / nvfp4.RANGE

    def cache_scale(self, attention: str, kind: str) -> torch.Tensor:
        """FP32 []: a `q_scale`, `k_scale` or `v_scale`. One latent is both key and value."""
        kind = kind.replace("v_", "k_")
        amax = _CACHE_AMAX[kind]
        return self.uniform(f"{attention}.{kind}", amax, 1.5 * amax) / nvfp4.E4M3_MAX

    def router(
        self, name: str, experts: int, top_k: int, spread: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """A bias within `spread` of the real one's centre, and a gain for each router row.

        Both are FP32 [experts]. As in a trained router the two cancel: with logits of variance
        1 times its gain, every expert reaches the top k equally often.
        """
        offset = self.uniform(f"{name}.bias", -spread, spread, experts)
        cut = NormalDist().inv_cdf(1 - min(top_k / experts, 0.25))
        return _BIAS_CENTRE + offset, torch.logit(_THRESHOLD - offset) / cut

    def _empty(self, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.device)
