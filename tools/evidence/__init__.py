"""Measures the judge, beside the usual checks, on kernels that were written without sight of it."""
