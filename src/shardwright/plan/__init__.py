"""Predicts which layouts fit in memory, and which is fastest."""
