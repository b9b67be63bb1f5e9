"""Each tuned layer beside Keras, PyTorch and the memory-bandwidth floor, at two sizes."""
