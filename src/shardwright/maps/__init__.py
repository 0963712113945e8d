"""Sharding maps: shards any `nn.Module` over a device mesh, with DTensor parameters."""
