"""Seeing inside training: gradients, values that are not finite, and reports to a tuner."""
