"""Once installed, glmpatch is in every vLLM process, also those that compile another model."""

import sys

import torch

from glmpatch.patching.wrapping import Wrapping


class Block(torch.nn.Module):
    def forward(self, x):
        return x + 1


def doubled(original):
    return lambda block, x: 2 * original(block, x)


def test_torch_compile_gets_stock_code_in_one_graph(monkeypatch):
    monkeypatch.setitem(sys.modules, "compiled_example", module := sys.modules[__name__])
    wrapping = Wrapping(module, "Block.forward", ["compiled_example:doubled"])
    try:
        block, x = Block(), torch.ones(1)
        # A compiled model's very first call is traced, and the tracer cannot import a module.
        compiled = torch.compile(lambda x: block(x), fullgraph=True, backend="eager")
        assert (compiled(x).item(), block(x).item(), compiled(x).item()) == (2, 4, 2)
    finally:
        wrapping.undo()
