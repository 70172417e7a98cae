"""Compares a model of one node with ONNX Runtime, optimised and not, in each form in which such a node may come."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from conformance.saved_form import save_optimized
from shared.common import BOTH_WAYS, CheckError, Tensors, run, tally

TOLERANCE = 1e-5
random = np.random.default_rng(0)


@dataclass
class Weight:
    array: Any


@dataclass
class Case:
    operator: str
    # Arrays, weights, and `None` for what is left out.
    inputs: list[Any]
    attributes: dict[str, Any]
    outputs: str = "y"
    domain: str = "com.microsoft"
    opset: int = 14
    domain_opset: int = 1

    def save(self, path: Path, vague: bool = False) -> Tensors:
        """Returns the inputs. The first size of each is declared as unknown.

        If it is vague, no input has a declared rank, and the weights are inputs too, with their values as defaults.
        """
        names = ["" if value is None else f"x{position}" for position, value in enumerate(self.inputs)]
        named = dict(zip(names, self.inputs, strict=True))
        inputs = {name: value for name, value in named.items() if isinstance(value, np.ndarray)}
        weights = {name: value.array for name, value in named.items() if isinstance(value, Weight)}
        declared = [declare(name, x, None if vague else [None, *x.shape[1:]][: x.ndim]) for name, x in inputs.items()]
        if vague:
            declared += [declare(name, x, x.shape) for name, x in weights.items()]
        outputs = self.outputs.split(",")
        node = helper.make_node(self.operator, names, outputs, domain=self.domain, **self.attributes)
        # ONNX Runtime cannot infer the type of a fourth output of attention.
        results = [
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
            if name == "scores"
            else helper.make_empty_tensor_value_info(name)
            for name in outputs
            if name
        ]
        initializers = [numpy_helper.from_array(x, name) for name, x in weights.items()]
        graph = helper.make_graph([node], "case", declared, results, initializers)
        opsets = [
            helper.make_opsetid("", self.opset),
            helper.make_opsetid(self.domain or "com.microsoft", self.domain_opset),
        ]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
        return inputs


def declare(name: str, array: Any, shape: Any) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def floats(*shape: int) -> Any:
    return random.standard_normal(shape, dtype=np.float32)


def weight(*shape: int) -> Weight:
    return Weight(floats(*shape) / 2)


def ints(values: object) -> Any:
    return np.array(values, np.int32)


def longs(*values: int) -> Any:
    return np.array(values, np.int64)


def codes(*shape: int) -> Any:
    return random.integers(0, 256, shape, np.uint8)


def compare(got: Tensors, wanted: Tensors, form: str) -> None:
    for name, array in wanted.items():
        if array.dtype == object:
            if got[name].tolist() != array.tolist():
                raise CheckError(f"{form}: {name} has other strings")
            continue
        if (got[name].dtype, got[name].shape) != (array.dtype, array.shape):
            raise CheckError(f"{form}: {name} is {got[name].dtype}{got[name].shape}, not {array.dtype}{array.shape}")
        largest = np.abs(array[np.isfinite(array)].astype(np.float64)).max(initial=0)
        if not np.allclose(got[name], array, 0, TOLERANCE * largest, equal_nan=True):
            raise CheckError(f"{form}: {name} has other values")


def check(case: Case) -> None:
    onnxruntime.set_default_logger_severity(4)
    with tempfile.TemporaryDirectory() as folder:
        plain, vague, saved = (Path(folder, f"{form}.onnx") for form in ("plain", "vague", "saved"))
        inputs = case.save(plain)
        case.save(vague, vague=True)
        try:
            session = save_optimized(plain, saved)
            results = session.run(None, inputs)
        except Exception as refusal:
            raise CheckError(f"ONNX Runtime refuses it: {refusal}") from refusal
        wanted = dict(zip((output.name for output in session.get_outputs()), results, strict=True))
        for path in (plain, vague, saved):
            for flags in BOTH_WAYS:
                compare(run(path, inputs, *flags), wanted, " ".join([path.stem, *flags]))


def check_all(title: str, cases: Iterable[Case], operators: list[str]) -> int:
    """Checks the cases of these operators, or all if none is named."""
    chosen = ((number, case) for number, case in enumerate(cases) if not operators or case.operator in operators)
    named = ((f"case {n}, {case.operator} {case.attributes!s:.200}", partial(check, case)) for n, case in chosen)
    return tally(title, named)
