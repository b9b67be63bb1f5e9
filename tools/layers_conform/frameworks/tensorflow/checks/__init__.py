"""The parts of checks that concern TensorFlow's ways. Each file is named after its check."""
