"""Turns another tool's config file into the options of `train`."""
