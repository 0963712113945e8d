"""Compares a parallelized model with plain transformers, and locates the first difference."""
