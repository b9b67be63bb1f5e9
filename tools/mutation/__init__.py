"""Measures the judge: mutates the library, and counts the mutants that conformance catches."""
