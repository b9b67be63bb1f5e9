"""The parts of checks that concern Keras's habits. Each file is named after its check."""
