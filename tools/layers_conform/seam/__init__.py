"""Where checks end and frameworks begin.

A check sees a `Subject`, which takes and returns NumPy arrays. Two things vary behind it: the
`Framework` makes tensors and takes gradients, and the subject's class knows one kind of target,
such as a Keras layer or a PyTorch module.
"""
