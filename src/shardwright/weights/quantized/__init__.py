"""Quantized checkpoints, read as the weights that they stand for."""
