"""Rows from files, each with its place. Memory does not grow with the file."""
