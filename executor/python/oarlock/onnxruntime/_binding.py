"""`IOBinding`: inputs and outputs that are named before a run."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock._arrays import Array
from oarlock._native import synchronize, upload
from oarlock.onnxruntime._errors import InvalidArgument
from oarlock.onnxruntime._value import OrtValue, at_address, place

if TYPE_CHECKING:
    from oarlock.onnxruntime._session import InferenceSession


def _wait_for(bound: Iterable[OrtValue | str]) -> None:
    for device in {one if isinstance(one, str) else one._device() for one in bound} - {"cpu"}:
        synchronize(device)


class IOBinding:
    """Inputs and outputs for `run_with_iobinding`. A run writes into the memory that is bound for an output.

    That may be bound for an input too. A cache is then appended to in place.

    Binding on `cuda` is unstable: it has not yet run on a GPU.
    """

    def __init__(self, session: "InferenceSession") -> None:
        self._input_names = {value.name for value in session.get_inputs() + session.get_overridable_initializers()}
        self._output_names = {value.name for value in session.get_outputs()}
        self._inputs: dict[str, OrtValue] = {}
        # Each output's memory, or only its device.
        self._targets: dict[str, OrtValue | str] = {}
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        """Binds an array, which each run reads where it lies."""
        self.bind_ortvalue_input(name, OrtValue(arr_on_cpu))

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        """Binds contiguous memory by its address. It must stay alive, and be ready when a run starts."""
        self.bind_ortvalue_input(name, at_address(place(device_type, device_id), element_type, shape, buffer_ptr))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Binds a value."""
        if name not in self._input_names:
            raise InvalidArgument(f'the model has no input named "{name}"')
        self._inputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Asks for an output on a device or, with `buffer_ptr`, in contiguous memory of exactly its type and shape."""
        device = place(device_type, device_id)
        if buffer_ptr is None:
            self._bind(name, device)
        elif element_type is None or shape is None:
            raise InvalidArgument("an output that is bound by its address needs an element_type and a shape")
        else:
            self._bind(name, at_address(device, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Asks for an output in a value of exactly its type and shape."""
        self._bind(name, ortvalue)

    def get_outputs(self) -> list[OrtValue]:
        """The last run's outputs, in the order in which they were bound."""
        return [self._results.get(name, OrtValue(None)) for name in self._targets]

    def copy_outputs_to_cpu(self) -> list[Any]:
        """Copies of them, as arrays."""
        return [copy.deepcopy(value.numpy()) for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        """Forgets the inputs."""
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        """Forgets the outputs."""
        self._targets.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Waits for all work on each GPU that holds an input, such as another library's that fills it."""
        _wait_for(self._inputs.values())

    def synchronize_outputs(self) -> None:
        """Waits for all work on each GPU that holds an output."""
        _wait_for(self._targets.values())

    def _bind(self, name: str, target: OrtValue | str) -> None:
        if name not in self._output_names:
            raise InvalidArgument(f'the model has no output named "{name}"')
        self._targets[name] = target
        self._results.pop(name, None)
        if isinstance(target, OrtValue):
            self._results[name] = target

    def _wants_gpu(self) -> bool:
        return any((at if isinstance(at, str) else at._device()) != "cpu" for at in self._targets.values())

    def _arrays(self) -> dict[str, Array]:
        """The memory of each output that a run can write where it lies."""
        values = {name: target._value for name, target in self._targets.items() if isinstance(target, OrtValue)}
        return {
            name: value
            for name, value in values.items()
            if isinstance(value, np.ndarray) and value.flags.carray and value.dtype.kind not in "OUST"
        }

    def _store(self, values: Mapping[str, Any]) -> None:
        for name, target in self._targets.items():
            value = values[name]
            if isinstance(target, OrtValue) and value is target._value:
                continue
            result = OrtValue(value)
            if isinstance(target, OrtValue):
                target.update_inplace(result)
            elif target == "cpu":
                self._results[name] = OrtValue(result.numpy())
            else:
                self._results[name] = result if result._device() == target else OrtValue(upload(result.numpy(), target))
