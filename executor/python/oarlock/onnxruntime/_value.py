"""`OrtValue`, and memory that is known only by its address."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from oarlock import Tensor, _native
from oarlock._arrays import Array, dtype_named
from oarlock.onnxruntime._errors import InvalidArgument
from oarlock.onnxruntime._types import TYPES, numpy_name, type_text

_DLPACK_CPU, _DLPACK_CUDA = 1, 2


def place(device_type: str, device_id: int) -> str:
    """Oarlock's name for a device."""
    if device_type.lower() not in ("cpu", "cuda"):
        raise InvalidArgument(f"Oarlock has no device of type {device_type!r}, only cpu and cuda")
    return "cpu" if device_type.lower() == "cpu" else f"cuda:{device_id}"


@dataclass
class _GpuMemory:
    """Looks like a `Tensor`. Unless it has an owner, whoever gave its address keeps it alive."""

    gpu: int
    address: int
    dtype: str
    shape: tuple[int, ...]
    owner: _native.Borrowed | None = None

    @property
    def device(self) -> str:
        return f"cuda:{self.gpu}"

    def _address(self) -> int:
        return self.address

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self.gpu

    def __dlpack__(self, **_: Any) -> Any:
        return _native.borrow_memory(self.gpu, self.address, self.dtype, self.shape)


def at_address(device: str, element_type: Any, shape: Sequence[int], address: int) -> "OrtValue":
    name, sizes = numpy_name(element_type), tuple(map(int, shape))
    if name == "str" or min(sizes, default=0) < 0 or (not address and 0 not in sizes):
        raise InvalidArgument(f"{name}{list(sizes)} cannot be bound at the address {address:#x}")
    if device != "cpu":
        return OrtValue(_GpuMemory(int(device.partition(":")[2]), address, name, sizes))
    dtype = dtype_named(name)
    if not address:
        return OrtValue(np.empty(sizes, dtype))
    memory = (ctypes.c_char * (math.prod(sizes) * dtype.itemsize)).from_address(address)
    return OrtValue(np.ndarray(sizes, dtype, memoryview(memory)))


class OrtValue:
    """A tensor on the CPU or a GPU, a sequence of tensors, or an optional value that is absent.

    A value on `cuda` is unstable: it has not yet run on a GPU.
    """

    def __init__(self, value: Any) -> None:
        self._value = value

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> "OrtValue":
        """On the CPU it shares the array's memory, if that is contiguous. On a GPU it is a copy."""
        if (device := place(device_type, device_id)) != "cpu":
            return cls(_native.upload(numpy_obj, device))
        return cls(np.require(numpy_obj, requirements=["C"]))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> "OrtValue":
        """Shares the array's bytes, as elements of another type of their size."""
        dtype = dtype_named(numpy_name(onnx_element_type))
        if dtype.itemsize != data.itemsize:
            raise InvalidArgument(f"elements of {data.dtype} are not of the size of {dtype}")
        return cls.ortvalue_from_numpy(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> "OrtValue":
        """A tensor of zeros. `element_type` is a type of NumPy's, or ONNX's number for one."""
        name = numpy_name(element_type)
        zeros = np.full(shape, "", object) if name == "str" else np.zeros(shape, dtype_named(name))
        return cls.ortvalue_from_numpy(zeros, device_type, device_id)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> "OrtValue":
        """Shares the memory of another library's tensor."""
        shared = _native.adopt(data)
        if isinstance(shared, _native.Borrowed):
            return cls(_GpuMemory(shared.gpu, shared.address, shared.dtype, tuple(shared.shape), shared))
        return cls(shared)

    def numpy(self) -> Any:
        """The elements, which are shared if they are on the CPU."""
        if isinstance(self._value, _GpuMemory):
            content = bytearray(self.tensor_size_in_bytes())
            _native.copy_from_gpu(self._value.gpu, self._value.address, content)
            return np.ndarray(self._value.shape, dtype_named(self._value.dtype), content)
        return self._value.numpy() if isinstance(self._value, Tensor) else self._value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **arguments: Any) -> Any:
        return self._tensor().__dlpack__(**arguments)

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, number = self._tensor().__dlpack_device__()
        return kind, number

    def update_inplace(self, data: Any) -> None:
        """Overwrites the elements with those of an array or an `OrtValue` of the same type and shape."""
        source = data if isinstance(data, OrtValue) else OrtValue(data)
        given, own = (f"{value.data_type()} {value.shape()}" for value in (source, self))
        if given != own:
            raise InvalidArgument(f"{given} cannot be written to {own}")
        if self._device() == "cpu":
            np.copyto(self._value, source.numpy())
        elif source._device() == self._device() and isinstance(source._value, Tensor):
            source._value._copy_to(self.data_ptr())
        else:
            _native.upload(source.numpy(), self._device())._copy_to(self.data_ptr())

    def data_ptr(self) -> int:
        """The address of the first element."""
        tensor = self._tensor()
        return int(tensor.ctypes.data if isinstance(tensor, np.ndarray) else tensor._address())

    def device_name(self) -> str:
        """`cpu` or `cuda`."""
        return self._device().partition(":")[0]

    def shape(self) -> list[int]:
        """The length of each axis."""
        return list(self._tensor().shape)

    def data_type(self) -> str:
        """Such as `tensor(float)`."""
        return type_text(self._dtype(), self.is_tensor_sequence())

    def element_type(self) -> int:
        """ONNX's number for the element type."""
        return TYPES[self._dtype()][1]

    def tensor_size_in_bytes(self) -> int:
        """The bytes that the elements take."""
        return math.prod(self.shape()) * dtype_named(self._dtype()).itemsize

    def has_value(self) -> bool:
        """Whether it is anything but an absent optional value."""
        return self._value is not None

    def is_tensor(self) -> bool:
        """Whether it is one tensor."""
        return self.has_value() and not self.is_tensor_sequence()

    def is_tensor_sequence(self) -> bool:
        """Whether it is a sequence of tensors."""
        return isinstance(self._value, list)

    def is_sparse_tensor(self) -> bool:
        """Never so."""
        return False

    def _tensor(self) -> Any:
        if not self.is_tensor():
            raise InvalidArgument("the value is not a tensor")
        return self._value

    def _dtype(self) -> str:
        return numpy_name((self._value[0] if self.is_tensor_sequence() and self._value else self._tensor()).dtype)

    def _device(self) -> str:
        return str(getattr(self._value, "device", "cpu"))
