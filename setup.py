"""Maps the three package roots. Metadata and tool settings are in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[
        *find_packages(".", include=["layers_lib*"]),
        *find_packages("specs", include=["layers_specs*"]),
        *find_packages("tools", include=["layers_conform*"]),
    ],
    package_dir={
        "layers_lib": "layers_lib",
        "layers_specs": "specs/layers_specs",
        "layers_conform": "tools/layers_conform",
    },
    package_data={"": ["py.typed", "*.css"]},
)
