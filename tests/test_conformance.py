"""The checks of one profile, on every spec of the library. CI runs the full one."""

import os

from layers_conform import conformance_test

test_library = conformance_test(profile=os.environ.get("CONFORMANCE_PROFILE", "quick"))
