"""What checks share: ways to compare a subject with its reference, or with itself."""
