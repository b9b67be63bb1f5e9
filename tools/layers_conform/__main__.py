"""`python -m layers_conform`, the same as `layers-conform`."""

from layers_conform.runner.cli import run

if __name__ == "__main__":
    run()
