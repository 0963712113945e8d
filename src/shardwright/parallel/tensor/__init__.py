"""Tensor parallelism, with or without the sequence split between its regions."""
