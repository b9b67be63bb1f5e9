"""Judging a target that has no spec.

`spec.py` makes one up from `flags.py`, by `probing.py` and `definitions.py`. Its reference is
`--reference`, or else the target itself, in float64 (`oracle.py`). `sizes.py` and `noise.py`
make up for what that lacks.
"""
