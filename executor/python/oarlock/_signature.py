"""A model's inputs and outputs, and the plain tensors in which its sequences, optional values and strings cross."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from oarlock import _native
from oarlock._arrays import Array, dtype_named, plain, readable
from oarlock._errors import InputError

# What the importer adds to a value's name for its other parts.
SHAPES, PRESENT = ".shapes", ".present"


@dataclass(frozen=True, kw_only=True)
class Port:
    """An input or an output of a model."""

    name: str
    dtype: str
    """NumPy's name for the element type, such as `float32`. It is `str` for strings."""
    shape: tuple[int | str | None, ...] | None
    """Each axis's length if it is fixed, or else its name if it has one. `None` if even the rank may vary."""
    is_sequence: bool = False
    """Whether it is a list of such tensors."""
    is_optional: bool = False
    """Whether it may be `None`."""
    has_default: bool = False
    """Whether it is an input that may be left out."""


def _ports(tensors: "list[_native.PortFields]", declared: "list[_native.Declared]") -> Iterator[Port]:
    known, own_names = {tensor[0]: tensor for tensor in tensors}, {name for name, _ in declared}
    for name, axes in declared or [(name, None) for name in known]:
        if name not in known:
            continue
        _, dtype, sizes, has_default = known[name]
        is_sequence, is_optional = (
            bool(declared) and name + part in known and name + part not in own_names for part in (SHAPES, PRESENT)
        )
        shape = None if axes is None else tuple(size or label for size, label in axes)
        if sizes is not None and not is_sequence:
            sizes = sizes[:-1] if dtype == "str" else sizes
            written = shape if shape is not None and len(shape) == len(sizes) else sizes
            shape = tuple(other if size is None else size for size, other in zip(sizes, written, strict=True))
        yield Port(
            name=name,
            dtype=dtype,
            shape=shape,
            is_sequence=is_sequence,
            is_optional=is_optional,
            has_default=has_default,
        )


def _escaped(name: str) -> str:
    """A name that cannot control the terminal on which a traceback appears."""
    return repr(str(name))[1:-1]


def _pack(port: Port, items: Any) -> tuple[Array, Array]:
    what = f'input "{_escaped(port.name)}"'
    if not isinstance(items, list | tuple):
        raise InputError(f"{what} is a sequence, so it must be a list of arrays")
    arrays = [plain(f"an item of {what}", item, port.dtype) for item in items]
    if len({array.dtype for array in arrays}) > 1:
        raise InputError(f"the items of {what} must all be {port.dtype}")
    shapes = np.full((len(arrays), max((array.ndim for array in arrays), default=0)), -1, np.int64)
    for row, array in zip(shapes, arrays, strict=True):
        row[: array.ndim] = array.shape
    return np.concatenate([array.ravel() for array in arrays] or [np.zeros(0, dtype_named(port.dtype))]), shapes


def _unpack(elements: Array, shapes: Array) -> list[Array]:
    items, start = [], 0
    for row in shapes:
        shape = row[row >= 0]
        items.append(readable(elements[start : start + shape.prod()].reshape(shape)))
        start += shape.prod()
    return items


class Signature:
    """Translates between a model's values and its engine's tensors."""

    def __init__(self, engine: _native.Engine) -> None:
        inputs, outputs = engine.declared
        self.inputs = tuple(_ports(engine.inputs, inputs))
        self.outputs = tuple(_ports(engine.outputs, outputs))
        self.output_names = [port.name for port in self.outputs]
        self.tensor_positions = {tensor[0]: position for position, tensor in enumerate(engine.outputs)}
        self.is_plain = (
            self.output_names == list(self.tensor_positions)
            and not any(port.is_sequence or port.is_optional for port in self.inputs)
            and all(port.dtype != "str" for port in self.outputs)
        )
        """Whether the values are the tensors, one for one."""
        self._outputs = {port.name: port for port in self.outputs}

    def pack(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        if not hasattr(inputs, "keys"):
            names = [port.name for port in self.inputs if not port.has_default]
            raise InputError(f"give the inputs by name, as a dict with the keys {names}")
        tensors = dict(inputs)
        for port in self.inputs:
            value = tensors.get(port.name)
            if port.is_optional:
                tensors[port.name + PRESENT] = np.array(value is not None)
            if port.is_sequence and (value is not None or port.is_optional):
                tensors[port.name], tensors[port.name + SHAPES] = _pack(port, [] if value is None else value)
            elif port.is_optional and value is None:
                rank = 1 if port.shape is None else len(port.shape) + (port.dtype == "str")
                tensors[port.name] = np.zeros((0,) * rank, dtype_named(port.dtype))
        return tensors

    def tensor_names(self, names: Iterable[str]) -> list[str]:
        """Those that make up these outputs."""
        # The names are read again for the results, which an iterator would not survive.
        if isinstance(names, str) or iter(names) is names:
            raise TypeError("give the names of outputs as a list")
        tensors = []
        for name in names:
            if (port := self._outputs.get(name)) is None:
                given = ", ".join(map(_escaped, self._outputs))
                raise InputError(f'the model has no output named "{_escaped(name)}"\n  the model gives: {given}')
            tensors.append(name)
            if port.is_sequence:
                tensors.append(name + SHAPES)
            if port.is_optional:
                tensors.append(name + PRESENT)
        return tensors

    def positions(self, names: Iterable[str]) -> list[int]:
        return [self.tensor_positions[name] for name in self.tensor_names(names)]

    def unpack(self, names: Sequence[str], tensors: list[Array]) -> list[Any]:
        values, parts = [], iter(tensors)
        for port in map(self._outputs.__getitem__, names):
            value = _unpack(next(parts), next(parts)) if port.is_sequence else readable(next(parts))
            values.append(None if port.is_optional and not next(parts) else value)
        return values
