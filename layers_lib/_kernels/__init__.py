"""Running a layer with other kernels than its own."""
