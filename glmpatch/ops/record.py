"""What an op declares. Records name code by strings, so declaring one imports nothing."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from glmpatch.patching.record import Patch, Target

CACHE_FORMATS = ("fp8_ds_mla", "fp8")
"""656 bytes a token (Hopper's default), and 576 (sm_100, or FlashInfer's backend on Hopper)."""

DECODE_TOKENS = (1, 2, 4, 6, 8, 16, 32, 64, 96)


@dataclass(frozen=True)
class Op:
    """All that the rest of glmpatch knows about an op.

    Attributes:
        name: Also the name of its patch.
        shape_fields: The fields of `Shape` that its speed depends on.
        tokens: The token counts at which it is tuned.
        packages: Its kernel packages. What their `op` and `config` modules import is hashed.
        trial: "module:Class", a `KernelTrial`.
        reads_cache: Whether it needs an FP8 cache, and is tuned for each format.
        reason, remove_when, targets: Those of its patch.
        widths: The fields of `Shape` that its kernels are written for, with their values.
        backend: Which choice of vLLM's, "moe" or "attention", decides what it is compared with.
        interacts: Whether its gain depends on the kernels around it, so that whole decoder
            layers have the last word.
        supersedes: Ops whose work it does too. They stand aside at the sizes that it serves.
        exchanges: Whether it moves data between ranks. Its trial then runs on all of them, its
            entry holds for one kind of node, and its patch is off until it is asked for.
        benchmarks: Its cases in `bench.layers`: "t" and a token count, then optionally "_" and
            the name of a variant that its trial knows.
        times_superseded: Whether its trial times the ops that it supersedes as stock's side, so
            that whole layers need not.
    """

    name: str
    shape_fields: tuple[str, ...]
    tokens: tuple[int, ...]
    packages: tuple[str, ...]
    trial: str
    reads_cache: bool = False
    reason: str = ""
    remove_when: str = ""
    targets: tuple[Target, ...] = ()
    widths: Mapping[str, int] = field(default_factory=dict, hash=False)
    backend: str | None = None
    interacts: bool = False
    supersedes: tuple[str, ...] = ()
    exchanges: bool = False
    benchmarks: tuple[str, ...] = ()
    times_superseded: bool = False

    @property
    def patch(self) -> Patch:
        return Patch(self.name, self.reason, self.targets, self.remove_when, not self.exchanges)
