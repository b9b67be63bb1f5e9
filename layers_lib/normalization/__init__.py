"""Normalization layers. `templates` makes the `norm` of other layers."""
