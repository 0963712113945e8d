"""Files to shards and back."""
