"""JAX. Its targets are functions, Flax NNX and Equinox modules, and Keras layers.

Each of them is a pure function of a tree of arrays, which `subject.py` keeps between calls.
"""
