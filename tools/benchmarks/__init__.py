"""Benchmarks against peers. Not shipped: run them from a checkout."""
