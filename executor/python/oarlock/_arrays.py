"""Makes arrays of the values that cannot be read where they lie, and strings of bytes. The native module calls this."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock._errors import InputError

Array = NDArray[Any]

CHAR = np.dtype("V1")
"""Strings cross to and from the native module as this, with a last axis of UTF-8 bytes that is filled up with zeros."""


def dtype_named(name: str) -> np.dtype[Any]:
    """NumPy's own type of this name, or that of `ml_dtypes`."""
    if name == "str":
        return CHAR
    if name == "bool" or hasattr(np, name):
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError as cause:
        raise ImportError(f"NumPy holds {name} only with the package ml_dtypes: pip install ml_dtypes") from cause
    scalar: type[np.generic] = getattr(ml_dtypes, name)
    return np.dtype(scalar)


def _utf_8(what: str, item: object) -> bytes:
    if not isinstance(item, str | bytes):
        raise InputError(f"{what} holds {type(item).__name__} objects, and is no array of numbers or of strings")
    try:
        encoded = (item if isinstance(item, str) else item.decode()).encode()
    except UnicodeError as cause:
        raise InputError(f"{what} holds a string that is not valid Unicode: {cause}") from None
    if b"\0" in encoded:
        raise InputError(f"{what} holds a string with a NUL character")
    return encoded


def plain(what: str, value: Any, declared: str | None) -> Array:
    """A dense, aligned array in the machine's byte order. Python's own values and lists take the declared type."""
    declared = None if hasattr(value, "dtype") else declared
    try:
        array = np.asarray(value, object if declared == "str" else None)
    except ValueError as cause:
        raise InputError(f"{what} is not an array: {cause}") from None
    if array.dtype.kind in "OSTU":
        rows = np.array([_utf_8(what, item) for item in array.ravel().tolist()], bytes)
        return rows.view(CHAR).reshape(*array.shape, rows.itemsize)
    if declared is not None and array.dtype.kind in "biuf":
        given = array
        with np.errstate(invalid="ignore"):
            array = given.astype(dtype_named(declared))
        if "float" not in declared and (changed := given[array != given]).size:
            raise InputError(f"{what} holds {changed[0]}, which does not fit the {declared} that the model takes")
    return np.require(array, array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="), ["C", "A"])


def decode_strings(array: Array) -> Array:
    """An array of `str` objects, from one of `CHAR`."""
    *shape, width = array.shape
    content = array.tobytes()
    rows = (content[row * width : (row + 1) * width] for row in range(math.prod(shape)))
    return np.array([row.rstrip(b"\0").decode(errors="replace") for row in rows], object).reshape(shape)
