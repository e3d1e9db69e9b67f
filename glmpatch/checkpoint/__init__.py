"""Checkpoints: the public ones, the audit, and synthetic stand-ins."""
