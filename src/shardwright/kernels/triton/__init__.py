"""The Triton source of the fused kernels. Only `kernels.fused.launch` imports these modules, and so Triton.

Every kernel computes in float32, rounds once, and adds nothing atomically, so its result repeats bit for bit. Row
numbers are 64-bit, since a long sequence has more than 2^31 values.
"""
