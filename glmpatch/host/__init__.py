"""This machine: its GPUs, processes and files."""
