"""Element types as ONNX names and numbers them."""

from typing import Any

import numpy as np

from oarlock.onnxruntime._errors import InvalidArgument

# By NumPy's name: ONNX Runtime's, and the number in `TensorProto.DataType`.
TYPES = {
    "float32": ("float", 1),
    "uint8": ("uint8", 2),
    "int8": ("int8", 3),
    "uint16": ("uint16", 4),
    "int16": ("int16", 5),
    "int32": ("int32", 6),
    "int64": ("int64", 7),
    "str": ("string", 8),
    "bool": ("bool", 9),
    "float16": ("float16", 10),
    "float64": ("double", 11),
    "uint32": ("uint32", 12),
    "uint64": ("uint64", 13),
    "bfloat16": ("bfloat16", 16),
    "float8_e4m3fn": ("float8e4m3fn", 17),
    "float8_e4m3fnuz": ("float8e4m3fnuz", 18),
    "float8_e5m2": ("float8e5m2", 19),
    "float8_e5m2fnuz": ("float8e5m2fnuz", 20),
    "uint4": ("uint4", 21),
    "int4": ("int4", 22),
    "float4_e2m1fn": ("float4e2m1", 23),
    "float8_e8m0fnu": ("float8e8m0", 24),
    "uint2": ("uint2", 25),
    "int2": ("int2", 26),
    "float6_e2m3fn": ("float6e2m3", 27),
    "float6_e3m2fn": ("float6e3m2", 28),
}
_BY_NUMBER = {number: name for name, (_, number) in TYPES.items()}


def numpy_name(element_type: Any) -> str:
    """Of a type of NumPy's, or of ONNX's number for one."""
    if isinstance(element_type, int):
        name = _BY_NUMBER.get(element_type)
    elif isinstance(element_type, str) and element_type in TYPES:
        name = element_type
    else:
        dtype = np.dtype(element_type)
        name = "str" if dtype.kind in "OSTU" else dtype.name
    if name is None or name not in TYPES:
        raise InvalidArgument(f"{element_type} is no element type of Oarlock's")
    return name


def type_text(name: str, is_sequence: bool = False, is_optional: bool = False, keys: str | None = None) -> str:
    text = f"tensor({TYPES[name][0]})"
    text = f"map({TYPES[keys][0]},{text})" if keys else text
    text = f"seq({text})" if is_sequence else text
    return f"optional({text})" if is_optional else text
