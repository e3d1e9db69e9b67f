"""Exchanges between the GPUs of one node, through stores into each other's memory."""
