import pytest
import torch


@pytest.fixture(autouse=True)
def poisoned_memory():
    """Torch then fills every `empty` tensor, so an op's outputs and workspaces start as NaN.

    Integers start at their largest value.
    """
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
