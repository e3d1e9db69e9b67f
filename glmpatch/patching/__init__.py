"""Declaring, checking, applying and undoing patches, and the receipts that prove them."""

from glmpatch.patching.activation import bypass, bypassed, is_applied

__all__ = ["bypass", "bypassed", "is_applied"]
