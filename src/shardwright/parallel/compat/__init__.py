"""Keeps the calls of transformers and PyTorch right on a laid-out model, or makes them raise."""
