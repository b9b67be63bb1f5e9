"""The blocks that networks are made of. `_parts` has the base of those with parts."""
