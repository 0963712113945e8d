"""Sampling from a laid-out model."""
