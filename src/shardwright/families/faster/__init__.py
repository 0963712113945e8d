"""Puts our kernels in the place of a family's norms, gated activations, rotary embedding, convolution and delta rule.

Nothing is known of a family. Its own code is run once on a few numbers, and is replaced only if ours gives the same.
"""
