"""Processes, devices and what passes between them."""
