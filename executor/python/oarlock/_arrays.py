"""Makes arrays of the values that cannot be read where they lie. The native module calls this."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock._errors import InputError

Array = NDArray[Any]


def dtype_named(name: str) -> np.dtype[Any]:
    """NumPy's own type of this name, or that of `ml_dtypes`."""
    if name == "str":
        return np.dtype(object)
    if name == "bool" or hasattr(np, name):
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError as cause:
        raise ImportError(f"NumPy holds {name} only with the package ml_dtypes: pip install ml_dtypes") from cause
    scalar: type[np.generic] = getattr(ml_dtypes, name)
    return np.dtype(scalar)


def plain(what: str, value: Any, declared: str | None) -> Array:
    """A dense, aligned array in the machine's byte order. Python's own values and lists take the declared type.

    An array of strings stays as it is.
    """
    declared = None if hasattr(value, "dtype") else declared
    try:
        array = np.asarray(value, object if declared == "str" else None)
    except ValueError as cause:
        raise InputError(f"{what} is not an array: {cause}") from None
    if array.dtype.kind in "OSTU":
        return array
    if declared is not None and array.dtype.kind in "biuf":
        given = array
        with np.errstate(invalid="ignore"):
            array = given.astype(dtype_named(declared))
        if "float" not in declared and (changed := given[array != given]).size:
            raise InputError(f"{what} holds {changed[0]}, which does not fit the {declared} that the model takes")
    return np.require(array, array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="), ["C", "A"])
