"""The parts of checks that concern PyTorch's ways. Each file is named after its check."""
