"""Attention back ends, matrix products and the chunked loss. Shapes are written as in `parallel`."""
