"""Declaring, checking, applying and undoing patches, and the receipts that prove them."""
