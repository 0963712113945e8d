"""Trades activation memory for recomputation or copies."""
