"""The parts of checks that concern JAX's ways. Each file is named after its check."""
