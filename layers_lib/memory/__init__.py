"""Training in less memory, with the same gradients."""

from layers_lib.memory._function import recompute_grad
from layers_lib.memory._model import recompute_model
from layers_lib.memory._reversible import ReversibleStack
from layers_lib.memory._stack import RecomputeStack
from layers_lib.memory._wrapper import Recompute

__all__ = ["Recompute", "RecomputeStack", "ReversibleStack", "recompute_grad", "recompute_model"]
