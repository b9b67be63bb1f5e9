"""The cases of `data_format`.

Shape patterns and references are channels last. For channels first, the judge moves the axes of
the same cases.
"""

from layers_specs import choice

DATA_FORMATS = choice(None, "channels_last", "Channels_Last")
