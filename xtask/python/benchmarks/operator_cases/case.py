"""How a case is described. Its tensors are made only when it runs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, parser

from shared.common import Tensors

f16, f32, f64 = np.float16, np.float32, np.float64
i8, i16, i32, i64 = np.int8, np.int16, np.int32, np.int64
u8, u32, u64 = np.uint8, np.uint32, np.uint64
FLOATS = (f32, f16, f64)
NUMBERS = (*FLOATS, i32, i64, u8)

BLOCK = (4, 256, 1024)
IMAGE = (1, 64, 128, 128)
SMALL_IMAGE = (1, 64, 64, 64)
TOKENS = (1, 512, 768)
MICROSOFT = "com.microsoft."
ML = "ai.onnx.ml."

# A shape to fill with the case's element type, a function of that type, a NumPy value, or `None` for what is left out.
Operand = Any


@dataclass(frozen=True)
class Work:
    model: onnx.ModelProto
    inputs: Tensors


@dataclass(frozen=True)
class Case:
    name: str
    operators: list[str]
    make: Callable[[], Work]


def filled(dtype: Any, shape: tuple[int, ...], seed: int = 0) -> Any:
    """Positive numbers that every function takes: floats below 1, and integers below 60."""
    random = np.random.default_rng(seed)
    if dtype is bool:
        return random.random(shape) > 0.5
    if np.issubdtype(dtype, np.integer):
        return random.integers(1, 60, shape).astype(dtype)
    return np.asarray(random.random(shape, f32) * 0.9 + 0.05, dtype)


def typed(dtype: Any, *shape: int) -> Operand:
    """An operand that keeps its own element type."""
    return lambda _: filled(dtype, shape)


def signed(*shape: int, scale: float = 1.0) -> Operand:
    """Floats from `-scale` to `scale`."""
    return lambda dtype: ((filled(f32, shape) * 2 - 1) * scale).astype(dtype)


def number(value: float) -> Operand:
    return lambda dtype: np.array(value, dtype)


def indices(limit: int, *shape: int, dtype: Any = i64) -> Operand:
    return lambda _: np.random.default_rng(0).integers(0, limit, shape).astype(dtype)


def longs(*values: int) -> Any:
    return np.array(values, i64)


def floats(*values: float) -> Any:
    return np.array(values, f32)


def boxes(count: int) -> Any:
    """The corners of boxes in a picture of 640 by 640."""
    corners = filled(f32, (count, 2)) * 560
    return np.concatenate([corners, corners + 20 + filled(f32, (count, 2), 1) * 60], 1)


def made(operand: Operand, dtype: Any, seed: int) -> Any:
    if isinstance(operand, tuple):
        return filled(dtype, operand, seed)
    return np.asarray(operand(dtype) if callable(operand) else operand)


def assemble(nodes: Sequence[onnx.NodeProto], inputs: Tensors, weights: Tensors, opset: int, ml_opset: int = 3) -> Work:
    """A model whose outputs are those of its last node."""
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in nodes[-1].output]
    initializers = [numpy_helper.from_array(x, name) for name, x in weights.items()]
    graph = helper.make_graph(nodes, "case", declared, outputs, initializers)
    versions = {"": opset, MICROSOFT[:-1]: 1, ML[:-1]: ml_opset}
    opsets = [helper.make_opsetid(domain, version) for domain, version in versions.items()]
    return Work(helper.make_model(graph, opset_imports=opsets, ir_version=10), inputs)


def node(
    name: str,
    inputs: Sequence[Operand],
    weights: Sequence[Operand] = (),
    /,
    types: Sequence[Any] = (f32,),
    outputs: int = 1,
    opset: int = 21,
    ml_opset: int = 3,
    **attributes: Any,
) -> Iterator[Case]:
    """A case of one node for each element type. Its name is the operator's, and perhaps a hyphen and a remark.

    The weights follow the inputs among its operands. An attribute may be a function that makes its value, and its
    name may end in an underscore that keeps it apart from these parameters.
    """
    operator = name.partition("-")[0]
    domain, _, op_type = operator.rpartition(".")

    def make(dtype: Any) -> Work:
        names: list[str] = []
        given: Tensors = {}
        fixed: Tensors = {}
        for position, operand in enumerate([*inputs, *weights]):
            names.append("" if operand is None else f"x{position}")
            if operand is not None:
                (given if position < len(inputs) else fixed)[names[-1]] = made(operand, dtype, position)
        results = [f"y{position}" for position in range(outputs)]
        values = {key.rstrip("_"): value() if callable(value) else value for key, value in attributes.items()}
        return assemble(
            [helper.make_node(op_type, names, results, domain=domain, **values)], given, fixed, opset, ml_opset
        )

    for dtype in types:
        yield Case(f"{name}-{np.dtype(dtype).name}", [operator], partial(make, dtype))


def graph(name: str, text: str, **inputs: Operand) -> Case:
    """A case of several nodes in ONNX's text form, for operators that cannot stand alone. It counts for all of them."""
    nodes = list(parser.parse_graph(f"case () => () {{ {text} }}").node)

    def make() -> Work:
        given = {key: made(operand, f32, seed) for seed, (key, operand) in enumerate(inputs.items())}
        return assemble(nodes, given, {}, 21)

    return Case(name, [one.op_type for one in nodes], make)
