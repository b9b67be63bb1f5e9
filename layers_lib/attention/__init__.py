"""Attention.

`multi_head` projects, turns and caches; `dot_product` checks arguments. Both end in `_averaging`,
which has the arithmetic of one tile of the scores, and visits those that `_tiling` lists.
"""
