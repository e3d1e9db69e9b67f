from dataclasses import dataclass


@dataclass(frozen=True)
class ToyConfig:
    block: int = 64
