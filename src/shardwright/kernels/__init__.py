"""Attention back ends and matrix products, for one device."""
