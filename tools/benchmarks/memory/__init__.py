"""Peak memory, step time and gradient error of the memory family, beside its peers."""
