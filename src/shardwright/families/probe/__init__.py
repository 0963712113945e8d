"""Finds what a model allows by running a narrow copy of it, since what a model declares proves nothing."""
