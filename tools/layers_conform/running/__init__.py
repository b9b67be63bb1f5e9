"""Runs the implementation under test on TensorFlow."""
