"""The process group, and collectives on tensors and on host objects."""
