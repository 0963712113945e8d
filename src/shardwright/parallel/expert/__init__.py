"""Mixtures of experts across ranks."""
