"""What the families share, written in `keras.ops`.

- Of values: `arguments`, `options`, `dtypes`, `shapes`, `tensors`, `masks`, `ragged` and `layout`.
- Of computing: `windows`, `moments`, `seeds`, `noise`, `replicas` and `symbolic`.
- Of layers: the bases `affine`, `pair` and `kernel_wrapper`; `decoding`; and, for inner layers,
  `templates`, `keywords`, `kernels` and `wrapping`.
- Of a block that runs twice: `bindings`, `replay` and `structures`.
"""
