"""Runs the benchmarks into docs/figures.json, and writes the docs' tables and plots from that.

`running` names the runs and starts them, and `results` reads what they stored. `on_tensorflow` and
`on_backends` make the tables, `plots` the pictures, and `pages` puts both in the docs.
"""
