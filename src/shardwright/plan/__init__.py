"""Predicts what fits and what is fastest, and finds sharding maps."""
