"""Declaring, checking, applying and undoing patches, and the receipts that prove them."""

from glmpatch.patching.activation import is_applied

__all__ = ["is_applied"]
