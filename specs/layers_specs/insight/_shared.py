"""What the callbacks' specs have in common."""

BAD_FREQUENCIES = (0, 1.5, "batch", True)
