import torch
from glmpatch_kernels.toy.config import ToyConfig
from glmpatch_kernels.toy.op import copy


def rehearse(config):
    copy(torch.empty(128, device="meta"), config)


def self_check():
    x = torch.randn(128)
    yield "toy", (copy(x, ToyConfig()) - x).abs().max().item()
