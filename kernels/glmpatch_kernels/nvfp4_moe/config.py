"""The choices that tuning makes for the MoE block."""

from dataclasses import dataclass, replace

FUSED_ROUTING_TOKENS = 32
"""Up to here one launch does the routing, and the whole block takes three."""
DECODE_TOKENS = 128
"""The decode kernels keep every token's sums in registers, which limits them to this many."""


@dataclass(frozen=True)
class MoeConfig:
    """`slots` picks the kernels: 8 for decode, 16 to 128 for the grouped GEMMs."""

    slots: int = 8
    # Routing in one launch.
    router_warps: int = 16
    lone_token: bool = False  # with one token, each block of gate/up routes for itself
    # Decode.
    up_rows: int = 32
    up_warps: int = 8
    up_chunk: int = 128
    up_registers: int = 128
    prefetch_down: bool = False
    down_tiles: int = 1
    down_warps: int = 8
    down_chunk: int = 128
    # Grouped GEMMs.
    wgmma: bool = False  # Hopper only
    stages: int = 4
    span: int = 1
    rounds: int = 4
    combine_tokens: int = 16
    combine_columns: int = 128


def candidates(tokens: int, arch: int) -> list[MoeConfig]:
    """The configs worth timing on a chip (90, 100), likeliest first."""
    configs = []
    if tokens <= DECODE_TOKENS:
        base = MoeConfig(lone_token=tokens == 1, router_warps=16 if tokens <= 16 else 8)
        ups = [
            (32, 8, 128),
            (32, 16, 128),
            (16, 8, 128),
            (16, 8, 256),
            (32, 4, 128),
            (32, 4, 256),
            (16, 4, 128),
            (64, 8, 128),
            (64, 4, 128),
            (16, 4, 256),
        ]
        downs = [
            (1, 4, 256),
            (1, 4, 128),
            (1, 8, 256),
            (1, 16, 128),
            (2, 8, 128),
            (3, 8, 128),
            (3, 8, 256),
            (3, 16, 128),
        ]
        configs += [
            replace(
                base,
                up_rows=r,
                up_warps=w,
                up_chunk=c,
                up_registers=255 if r * c > 4096 else 168 if c > 128 else 128,
            )
            for r, w, c in ups
        ]
        configs += [
            replace(base, down_tiles=t, down_warps=w, down_chunk=c)
            for t, w, c in downs
            if t == 1 or tokens <= 32
        ]
        if tokens <= 8:
            configs += [replace(base, prefetch_down=True), replace(base, router_warps=8)]
        if tokens == 1:
            configs += [replace(base, lone_token=False)]
    if tokens >= 32:
        for slots in (16, 32, 64, 128):
            if not (tokens / 64 <= slots <= max(16, tokens / 8)):
                continue
            for wgmma, stages, span, rounds in [
                (True, 4, 1, 4),
                (True, 3, 1, 8),
                (True, 4, 2, 2),
                (False, 2, 2, 4),
                (False, 4, 1, 2),
                (False, 3, 1, 8),
                (False, 3, 2, 8),
            ]:
                if (slots > 32 and (span > 1 or (slots > 64 and not wgmma))) or (
                    wgmma and arch != 90
                ):
                    continue
                configs.append(
                    MoeConfig(
                        slots=slots,
                        wgmma=wgmma,
                        stages=stages,
                        span=span,
                        rounds=rounds,
                        combine_tokens=16 if tokens <= 512 else 64,
                    )
                )
        if tokens >= 512:
            configs += [
                replace(configs[-1], combine_tokens=t, combine_columns=c)
                for t, c in [(32, 128), (32, 256), (64, 64), (128, 64)]
            ]
    return configs
