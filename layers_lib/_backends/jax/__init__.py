"""JAX. Under `keras.distribution` one program sees the whole batch, so it has no `replicas`."""
