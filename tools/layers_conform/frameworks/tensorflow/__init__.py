"""TensorFlow. Its targets are functions and Keras layers.

`framework.py` is the seam, `modes.py` the ways of running, and `checks/` what only TensorFlow has.
`probes.py`, `retention.py` and `standing_in.py` serve the check of laws, and `hlo.py`,
`compiling.py` and `compilers/` the checks that compile for an accelerator.
"""
