"""The real TPU and GPU compilers, which need no device. They compile; they do not run."""
