"""Number formats: how values are fitted, rounded, packed into bytes and decoded."""
