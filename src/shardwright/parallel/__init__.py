"""The parallel strategies: FSDP, and tensor, sequence, expert and pipeline parallelism.

Shapes are written with these letters, here and in `step`, `families` and `kernels`. A prime marks a dimension that is
this rank's shard, as in (T', H, D).

    B rows    L row length    T tokens, padding removed    C model width    V vocabulary
    H query heads    G key/value heads    D head width (Dv: of values, where that differs)
    E experts    K experts or keys that each token chooses

A mesh has axes and a tensor has dims.
"""
