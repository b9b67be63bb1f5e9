"""What the memory specs have in common."""

from layers_specs import choice
from layers_specs.normalization.layer_normalization import LayerNorm

LAWS = {
    "same values": "same_values",
    "same gradients": "same_gradients",
    "State is updated once": "state_updated_once",
    "runs again": "recomputes",
}

BLOCKS = choice(LayerNorm(epsilon=0.5), LayerNorm(epsilon=0.1, center=False))
