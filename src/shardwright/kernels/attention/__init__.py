"""Exact attention over packed documents, in memory that is linear in the tokens."""
