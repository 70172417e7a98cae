"""ONNX's standard back-end interface. It needs the `onnx` package, and can be given to `onnx.backend.test`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

import oarlock
from oarlock import _native
from oarlock._model import Source
from oarlock.onnxruntime._providers import CPU, CUDA
from oarlock.onnxruntime._session import InferenceSession

__all__ = ["Backend", "PreparedModel", "is_compatible", "prepare", "run", "run_model", "run_node", "supports_device"]


class PreparedModel(base.BackendRep):
    """A compiled model."""

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs = [value.name for value in session.get_inputs()]
        self._outputs = base.namedtupledict("Outputs", [value.name for value in session.get_outputs()])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes inputs by name, as a list in the model's order, or as one array. Outputs have positions and names."""
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(values) != len(self._inputs):
                raise oarlock.InputError(f"{len(values)} inputs were given, but the model takes {self._inputs}")
            inputs = dict(zip(self._inputs, values, strict=True))
        return self._outputs(*self._session.run(None, inputs))


class Backend(base.Backend):
    """Oarlock as a back end. A device is `CPU`, or `CUDA` or `CUDA:N`, which are unstable."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether this machine has it."""
        return device.partition(":")[0] in ("CPU", "CUDA") and _native.why_unavailable(device) is None

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto | Source, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether the model can be compiled for the device, which is found by trying."""
        try:
            cls.prepare(model, device)
        except oarlock.Error:
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto | Source, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        """Compiles a model, which may also be a path or bytes."""
        if not cls.supports_device(device):
            raise oarlock.DeviceError(f"this machine has no device {device!r}")
        kind, _, number = device.partition(":")
        provider = (CUDA, {"device_id": number or 0}) if kind == "CUDA" else (CPU, {})
        source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
        return PreparedModel(InferenceSession(source, providers=[provider]))

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Runs one node on arrays, given by name or in order. `opset_version` is the newest of `onnx` by default."""
        names: Sequence[str] = [name for name in node.input if name]
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        arrays = {name: np.asarray(value) for name, value in given.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        opsets = {node.domain: 1, "": kwargs.get("opset_version", onnx.defs.onnx_opset_version())}
        model = helper.make_model(
            helper.make_graph([node], "node", declared, outputs),
            opset_imports=[helper.make_opsetid(*opset) for opset in opsets.items()],
        )
        return cls.prepare(model, device).run(arrays)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run = run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
