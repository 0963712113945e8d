"""The strategies, one file each.

Shapes are written with these letters. A prime marks a dimension that is this rank's shard, as in (T', H, D).

    B rows    L row length    T tokens, padding removed    C model width    V vocabulary
    H query heads    G key/value heads    D head width

A mesh has axes and a tensor has dims.
"""
