"""Translates the types of a session's inputs and outputs, such as `tensor(float)`, to those of other libraries."""

from typing import Any

from oarlock._arrays import dtype_named
from oarlock.onnxruntime._session import InferenceSession, NodeArg
from oarlock.onnxruntime._types import TYPES, numpy_name, type_text

_NUMPY_NAMES = {type_text(name): name for name in TYPES}


def _name(ort_type: str) -> str:
    if ort_type not in _NUMPY_NAMES:
        raise ValueError(f"{ort_type} is not the type of a tensor")
    return _NUMPY_NAMES[ort_type]


def _torch_type(name: str) -> Any:
    import torch

    if not isinstance(dtype := getattr(torch, name, None), torch.dtype):
        raise ValueError(f"PyTorch has no type {name}")
    return dtype


def _type_of(name: str, values: list[NodeArg]) -> str:
    for value in values:
        if value.name == name:
            return value.type
    raise ValueError(f'there is no "{name}" among {[value.name for value in values]}')


def _types(session: InferenceSession) -> dict[str, str]:
    return {value.name: value.type for value in session.get_inputs() + session.get_outputs()}


class TypeHelper:
    """Each method raises `ValueError` for a name or a type that has no counterpart."""

    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        """The type of an input."""
        return _type_of(name, ort_session.get_inputs())

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        """The type of an output."""
        return _type_of(name, ort_session.get_outputs())

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        """NumPy's type for the elements of a tensor of numbers."""
        if (name := _name(ort_type)) == "str":
            raise ValueError(f"{ort_type} does not hold numbers")
        return dtype_named(name).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        """PyTorch's type for a tensor's elements."""
        return _torch_type(_name(ort_type))

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        """ONNX's number for a tensor's elements."""
        return TYPES[_name(ort_type)][1]

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        """PyTorch's type for one of NumPy's."""
        return _torch_type(numpy_name(numpy_type))

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> Any:
        """NumPy's type for one of PyTorch's."""
        if (name := str(torch_type).removeprefix("torch.")) not in TYPES:
            raise ValueError(f"{torch_type} is no element type of Oarlock's")
        return dtype_named(name).type

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        """NumPy's type for each input and output."""
        return {name: TypeHelper.ort_type_to_numpy_type(text) for name, text in _types(ort_session).items()}

    @staticmethod
    def get_io_torch_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        """PyTorch's type for each input and output."""
        return {name: TypeHelper.ort_type_to_torch_type(text) for name, text in _types(ort_session).items()}

    @staticmethod
    def get_io_onnx_type_map(ort_session: InferenceSession) -> dict[str, int]:
        """ONNX's number for the type of each input and output."""
        return {name: TypeHelper.ort_type_to_onnx_type(text) for name, text in _types(ort_session).items()}
