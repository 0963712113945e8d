"""Context parallelism: ranks hold pieces of the sequence, and meet only in attention."""
