"""Ports that few models use, held to the same standard as the rest."""

from layers_lib.research._nalu import NALU

__all__ = ["NALU"]
