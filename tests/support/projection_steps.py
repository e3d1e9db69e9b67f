"""Seeded arguments for `prepare_attention`, up to its selection buffer."""

import torch

from glmpatch_kernels.projection import cases
from glmpatch_kernels.sparse_mla.layout import PLAIN_ROW
from support.devices import DEVICE, ON_GPU

HIDDEN = 6144 if ON_GPU else 2048


def step(tokens, row, indexer):
    torch.manual_seed(tokens)
    return (
        torch.randn(tokens, HIDDEN, device=DEVICE).bfloat16(),
        torch.randint(cases.POSITIONS, (tokens,), device=DEVICE),
        cases.random_weights(HIDDEN, DEVICE, indexer=indexer, blackwell=row == PLAIN_ROW),
        cases.empty_slots(tokens, row, DEVICE),
        cases.empty_slots(tokens, cases.INDEX_ROW, DEVICE) if indexer else None,
    )
