"""Every use of Keras's private API. `tests/library/test_private.py` pins each one.

Nothing here is looked up until it is used, so a name that has moved stops only what needs it.
"""
