"""What an op declares. Records name code by strings, so declaring one imports nothing."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from glmpatch.patching.features import Feature
from glmpatch.patching.record import Patch

CACHE_FORMATS = ("fp8_ds_mla", "fp8")
"""656 bytes a token (Hopper's default), and 576 (sm_100, or FlashInfer's backend on Hopper)."""

DECODE_TOKENS = (1, 2, 4, 6, 8, 16, 32, 64, 96)

KERNELS_REFUSE = frozenset(
    {
        *(Feature.OTHER_MODEL, Feature.OTHER_DTYPE, Feature.LORA, Feature.BATCH_INVARIANCE),
        *(Feature.EXPERT_BALANCING, Feature.DATA_PARALLEL, Feature.PIPELINE_PARALLEL),
        *(Feature.CONTEXT_PARALLEL, Feature.MICRO_BATCHING, Feature.COMPILE),
        *(Feature.WEIGHT_OFFLOADING, Feature.WEIGHT_CACHE),
    }
)
"""What the patches inside the model start from. A record adds to it, or takes from it."""

CACHE_READERS_REFUSE = KERNELS_REFUSE | {Feature.OTHER_KV_DTYPE, Feature.HISPARSE}


@dataclass(frozen=True, kw_only=True)
class Op:
    """All that the rest of glmpatch knows about an op.

    Attributes:
        patch: What puts it into vLLM, and names it.
        shape_fields: The fields of `Shape` that its speed depends on.
        tokens: The token counts at which it is tuned.
        packages: Its kernel packages. What their `op` and `config` modules import is hashed.
        trial: "module:Class", a `KernelTrial`.
        reads_cache: Whether it needs an FP8 cache, and is tuned for each format.
        widths: The fields of `Shape` that its kernels are written for, with their values.
        backend: Which choice of vLLM's, "moe" or "attention", decides what it is compared with.
        interacts: Whether its gain depends on the kernels around it, so that whole decoder
            layers have the last word.
        supersedes: Ops whose work it does too. They stand aside at the sizes that it serves.
        times_superseded: Whether its trial times the ops that it supersedes as stock's side, so
            that whole layers need not.
        exchanges: Whether it moves data between ranks. Its trial then runs on all of them, and its
            entry holds for one kind of node.
        benchmarks: Its cases in `bench.layers`: "t" and a token count, then optionally "_" and
            the name of a variant that its trial knows.
    """

    patch: Patch
    shape_fields: tuple[str, ...]
    tokens: tuple[int, ...]
    packages: tuple[str, ...]
    trial: str
    reads_cache: bool = False
    widths: Mapping[str, int] = field(default_factory=dict, hash=False)
    backend: str | None = None
    interacts: bool = False
    supersedes: tuple[str, ...] = ()
    times_superseded: bool = False
    exchanges: bool = False
    benchmarks: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.patch.name
