"""Example programs: `python -m layers_lib.examples.NAME --help`."""
