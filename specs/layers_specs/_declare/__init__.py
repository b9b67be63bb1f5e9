"""How a spec is declared. The public names are exported by `layers_specs`."""
