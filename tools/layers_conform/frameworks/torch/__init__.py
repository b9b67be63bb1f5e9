"""PyTorch. Its targets are functions, `autograd.Function`s, modules and Keras layers."""
