"""Training checkpoints, which any layout can resume. docs/checkpoints.md gives the format."""
