"""Ports that few models use, held to the same standard as the rest."""

__all__: list[str] = []
