"""The full profile, on every spec of the library. `make conform` runs the quick one."""

import pytest

from layers_conform import conformance_test

test_library = pytest.mark.slow(conformance_test())
