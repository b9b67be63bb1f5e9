"""Example programs: `python -m layers_lib.examples.NAME --help`. Each is one file to copy."""
