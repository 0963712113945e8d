"""Sharding maps: any module, on any mesh, with DTensor parameters."""
