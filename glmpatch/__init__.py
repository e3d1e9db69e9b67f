"""Patches that make vLLM serve GLM-5.2 NVFP4 faster. Importing this package activates them."""

from __future__ import annotations

from glmpatch.errors import GlmpatchError
from glmpatch.metrics import hooks as _metrics_hooks
from glmpatch.patches import PATCHES as _PATCHES
from glmpatch.patches.api_key import API_KEY as _API_KEY
from glmpatch.patching import activation as _activation

TYPE_CHECKING = False  # Here and in patching/, importing typing would slow every start.
if TYPE_CHECKING:
    from typing import Any

__version__ = "0.1.0"  # Also known in a bundle, which has no package metadata.
__all__ = ["GlmpatchError", "activate", "deactivate", "status"]


def activate() -> None:
    """Turn on the patches that the environment selects, here and in processes started later.

    It works before or after `import vllm`, and a second call is harmless. Build the model after it.
    """
    _activation.activate(_PATCHES, (_API_KEY, *_metrics_hooks()))


def deactivate() -> None:
    """Put back everything that `activate` changed. A model built while patched must be rebuilt."""
    _activation.deactivate()


def status() -> dict[str, dict[str, Any]]:
    """Each patch by name: its state in this process, its reason and targets, and what it ran."""
    return _activation.status()


try:
    activate()
except GlmpatchError as _error:
    # vLLM swallows an exception from a plugin's import, and would then serve unpatched.
    raise SystemExit(f"glmpatch: {_error}") from None
