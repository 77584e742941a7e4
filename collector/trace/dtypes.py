"""Element types: their names in NumPy, PyTorch and JAX, and their numbers in TensorFlow's DataType."""

# (DataType, bytes for each element)
DTYPES: dict[str, tuple[int, int]] = {
    "float32": (1, 4),
    "float64": (2, 8),
    "int32": (3, 4),
    "uint8": (4, 1),
    "int16": (5, 2),
    "int8": (6, 1),
    "complex64": (8, 8),
    "int64": (9, 8),
    "bool": (10, 1),
    "bfloat16": (14, 2),
    "uint16": (17, 2),
    "complex128": (18, 16),
    "float16": (19, 2),
    "uint32": (22, 4),
    "uint64": (23, 8),
    "float8_e5m2": (24, 1),
    "float8_e4m3fn": (25, 1),
    "float8_e4m3fnuz": (26, 1),
    "float8_e4m3b11fnuz": (27, 1),
    "float8_e5m2fnuz": (28, 1),
}
