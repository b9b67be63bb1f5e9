"""Every check of the full profile, on every spec of the library."""

from layers_conform import conformance_test

test_library = conformance_test(profile="full")
