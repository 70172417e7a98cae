"""A random ONNX graph that grows node by node, with the values that ONNX Runtime and ONNX's reference give it."""

import warnings
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

from conformance.unspecified import is_unspecified

Array = NDArray[Any]
FLOATS = ("float32",) * 8 + ("float64", "float16")
INTEGERS = ("int64", "int64", "int32", "int32", "int16", "int8", "uint8", "uint16", "uint32", "uint64")
ANY = FLOATS * 2 + INTEGERS + ("bool",)
MOST_ELEMENTS = 20_000
# How maps, scans and depth images mark a missing pixel. It must spoil only the results that depend on it.
NO_DATA = (np.nan, np.inf, -3.4e38, 1e20, -9999.0)
# No ordinary value of a graph is larger, so one that is comes from a no-data value.
LARGEST_ORDINARY = 1e3
# Their floats have one right value, given the same operands.
EXACT = {
    *("Abs", "Cast", "Ceil", "Clip", "Compress", "Concat", "DepthToSpace", "Expand", "Flatten", "Floor", "Gather"),
    *("GatherElements", "GatherND", "Identity", "Max", "MaxPool", "Min", "Neg", "Pad", "ReduceMax", "ReduceMin"),
    *("Relu", "Reshape", "Round", "Sign", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "TopK", "Transpose"),
    *("Trilu", "Unsqueeze", "Where"),
}
# Each of their results is a weighted sum, to which an element of an operand adds at most one term.
SUMS = {
    "Add",
    "Sub",
    "Mul",
    "AveragePool",
    "Conv",
    "ConvTranspose",
    "CumSum",
    "Gemm",
    "MatMul",
    "ReduceMean",
    "ReduceSum",
}


class UnfitError(Exception):
    """The node is not valid ONNX, or its result is not one that runtimes can be held to."""


@dataclass
class Value:
    name: str
    array: Array
    # The relative error of the coarsest rounding that it has been through, or 0.
    rounding: float = 0.0

    @property
    def shape(self) -> list[int]:
        return list(self.array.shape)

    @property
    def rank(self) -> int:
        return self.array.ndim

    @property
    def dtype(self) -> str:
        return self.array.dtype.name


def magnitude(array: Array) -> float:
    """The largest ordinary element."""
    sizes = np.abs(array.astype(np.float64))
    return float(sizes[sizes <= LARGEST_ORDINARY].max(initial=0))


def is_huge(array: Array) -> bool:
    return array.dtype.kind == "f" and bool(np.any(np.isfinite(array) & (np.abs(array) > LARGEST_ORDINARY)))


def tolerance(rounding: float) -> float:
    """As a share of a tensor's largest element."""
    return 1e-2 if rounding > 1e-5 else 1e-4


def agree(some: list[Array], others: list[Array], share: float) -> bool:
    def close(a: Array, b: Array) -> bool:
        if a.dtype.kind != "f":
            return np.array_equal(a, b)
        allowed = share * np.where(np.isfinite(b), np.maximum(np.abs(b), max(magnitude(b), 0.1)), 0)
        with np.errstate(all="ignore"):
            return bool(np.all((np.abs(a - b) <= allowed) | (a == b) | (np.isnan(a) & np.isnan(b))))

    return len(some) == len(others) and all(
        (a.shape, a.dtype) == (b.shape, b.dtype) and close(a, b) for a, b in zip(some, others, strict=True)
    )


def declare(value: Value, shape: list[Any] | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(value.name, helper.np_dtype_to_tensor_dtype(value.array.dtype), shape)


class Graph:
    def __init__(self, seed: int) -> None:
        self.random, self.numbers = Random(seed), np.random.default_rng(seed)
        self.opset = self.random.choice([*range(7, 25), 11, 13, 17, 18, 21])
        self.has_specials, self.has_empties = self.random.random() < 0.08, self.random.random() < 0.1
        self.no_data = self.random.choice(NO_DATA) if self.random.random() < 0.15 else None
        self.nodes: list[onnx.NodeProto] = []
        self.sources: list[Value] = []
        self.results: list[Value] = []
        self.named = 0
        # The reference's results for the last node, if they are not ONNX Runtime's. The graph then ends there.
        self.disputed: list[Array] | None = None

    def size(self) -> int:
        if self.has_empties and self.random.random() < 0.2:
            return 0
        return self.random.choice([1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 16, 17, 33])

    def given(self, array: Any) -> Value:
        """An input or an initialiser."""
        self.named += 1
        self.sources.append(Value(f"v{self.named}", np.asarray(array)))
        return self.sources[-1]

    def fresh(self, shape: list[int], dtype: str, positive: bool = False) -> Value:
        if np.prod(shape) > MOST_ELEMENTS:
            raise UnfitError
        kind = np.dtype(dtype).kind
        array: Array = self.numbers.integers(0 if kind in "ub" else -9, 2 if kind == "b" else 10, shape)
        if kind == "f":
            array = array / 4 if self.random.random() < 0.3 else self.numbers.standard_normal(shape)
            if self.has_specials and not positive:
                specials = self.numbers.choice([np.nan, np.inf, -np.inf, -0.0], shape)
                array = np.where(self.numbers.random(shape) < 0.05, specials, array)
        return self.given(np.asarray(np.abs(array) + 1 if positive else array).astype(dtype))

    def pick(self, dtypes: tuple[str, ...] = ANY, ranks: range = range(6)) -> Value:
        """Mostly the latest result that fits, so that chains form and are fused."""
        fitting = [value for value in self.results if value.dtype in dtypes and value.rank in ranks]
        if fitting and self.random.random() < 0.9:
            return fitting[-1] if self.random.random() < 0.75 else self.random.choice(fitting)
        return self.marked(
            self.fresh([self.size() for _ in range(self.random.choice(ranks))], self.random.choice(dtypes))
        )

    def marked(self, value: Value) -> Value:
        """The same data with one element missing, if this graph has a no-data value."""
        if self.no_data and value.dtype == "float32" and value.array.size > 0:
            value.array.flat[self.random.randrange(value.array.size)] = self.no_data
        return value

    def beside(self, x: Value, dtype: str = "", positive: bool = False) -> Value:
        """A value that broadcasts to the shape of `x`."""
        twins = [value for value in self.results if (value.shape, value.dtype) == (x.shape, dtype or x.dtype)]
        if twins and not positive and self.random.random() < 0.3:
            return self.random.choice(twins)
        shape = [self.random.choice([size, size, 1]) for size in x.shape[self.random.randint(0, x.rank) :]]
        return self.fresh(shape, dtype or x.dtype, positive)

    def model(self, nodes: list[onnx.NodeProto], inputs: list[Any], outputs: list[Any], fixed: list[Value]) -> Any:
        initializers = [numpy_helper.from_array(value.array, value.name) for value in fixed]
        graph = helper.make_graph(nodes, "random", inputs, outputs, initializers)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)

    def add(self, op: str, *given: Value | None, outputs: int = 1, **named: Any) -> Value:
        """Adds a node, and gives its first result.

        Each of `named` is an attribute or an input, whichever the opset makes it, and is left out if it is neither.
        """
        if self.disputed is not None or not onnx.defs.has(op, self.opset):
            raise UnfitError
        schema = onnx.defs.get_schema(op, self.opset)
        named = {name: value for name, value in named.items() if value is not None}
        operands = list(given)
        for formal in schema.inputs[len(given) :]:
            value = named.get(formal.name)
            array = np.array(value, np.int64) if isinstance(value, list) else value
            operands.append(None if value is None else self.given(array))
        attributes = {name: np.asarray(value).tolist() for name, value in named.items() if name in schema.attributes}
        if [] in attributes.values():
            raise UnfitError
        while operands and operands[-1] is None:
            operands.pop()
        names = [f"v{self.named + 1 + position}" for position in range(outputs)]
        self.named += outputs
        node = helper.make_node(op, [value.name if value else "" for value in operands], names, **attributes)
        if is_unspecified(node, [value.array for value in operands if value]):
            raise UnfitError
        self.results += self.evaluate(node, list({value.name: value for value in operands if value}.values()))
        self.nodes.append(node)
        return self.results[-outputs]

    def evaluate(self, node: onnx.NodeProto, operands: list[Value]) -> list[Value]:
        untyped = [helper.make_empty_tensor_value_info(name) for name in node.output]
        model = self.model([node], [declare(value, value.shape) for value in operands], untyped, [])
        feeds = {value.name: value.array for value in operands}
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        peers: list[Any] = []
        answers = []
        with warnings.catch_warnings(action="ignore"):
            try:
                model = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
                session = onnxruntime.InferenceSession(model.SerializeToString(), options)
                answers.append(session.run(None, feeds))
                peers.append(session)
            except NoKernel:
                # The reference alone will do for the other types. It knows only the latest form of many operators.
                if any(array.dtype == np.float64 for array in feeds.values()):
                    raise UnfitError from None
            except Exception as refusal:
                raise UnfitError from refusal
            try:
                reference: Any = ReferenceEvaluator(model)
                answers.append([np.asarray(result) for result in reference.run(None, feeds)])
                peers.append(reference)
            except Exception as refusal:
                if not peers:
                    raise UnfitError from refusal
            results = answers[0]
            declared = [helper.tensor_dtype_to_np_dtype(out.type.tensor_type.elem_type) for out in model.graph.output]
            if [result.dtype for result in results] != declared:
                raise UnfitError
            if any(x.size > MOST_ELEMENTS for x in results):
                raise UnfitError
            if any(map(is_huge, [*feeds.values(), *results])) and not self.takes_huge_values(node, operands):
                raise UnfitError
            inherited = max((value.rounding for value in operands), default=0.0)
            is_half = any(array.dtype == np.float16 for array in (*feeds.values(), *results))
            rounding = max(inherited, 1e-3 if is_half else 0.0 if node.op_type in EXACT else 2e-6)
            # A result must not hang on how its operands were rounded, as a floor or a quotient can.
            nudges = {value.name: self.nudge(value) for value in operands if value.rounding}
            for sign in (1, -1) if nudges else ():
                moved = {name: np.asarray(feeds[name] + sign * by, feeds[name].dtype) for name, by in nudges.items()}
                if not agree(
                    [np.asarray(x) for x in peers[0].run(None, feeds | moved)], results, tolerance(rounding) / 2
                ):
                    raise UnfitError
            if not agree(answers[-1], results, tolerance(rounding)):
                self.disputed = answers[-1]
        return [Value(name, x, rounding * (x.dtype.kind == "f")) for name, x in zip(node.output, results, strict=True)]

    def takes_huge_values(self, node: onnx.NodeProto, operands: list[Value]) -> bool:
        """Whether the node's results are still well defined. A sum is only while its huge terms cannot cancel."""
        if not self.no_data:
            return False
        huge_terms = sum(int((np.abs(value.array) > LARGEST_ORDINARY).sum()) for value in operands)
        return node.op_type in EXACT - {"Cast"} or (node.op_type in SUMS and huge_terms == 1)

    def nudge(self, value: Value) -> Array:
        return self.numbers.uniform(-2, 2, value.shape) * value.rounding * max(magnitude(value.array), 0.1)

    def finish(self) -> tuple[Any, list[Value], list[Value]]:
        """The model, its inputs and its outputs. The last node's results come last."""
        read = {name for node in self.nodes for name in node.input}
        sources = [value for value in self.sources if value.name in read]
        data = {node.input[0] for node in self.nodes}
        inputs = [value for value in sources if self.random.random() < (0.9 if value.name in data else 0.25)]
        fixed = [value for value in sources if all(value is not other for other in inputs)]
        outputs = [value for value in self.results if value.name not in read or self.random.random() < 0.1]
        known = self.random.choice([0.0, 0.5, 1.0])
        has_ranks = self.random.random() < 0.8

        def shape(value: Value) -> list[int | None] | None:
            return [size if self.random.random() < known else None for size in value.shape] if has_ranks else None

        shapes = map(shape, inputs)
        declared = list(map(declare, inputs, shapes))
        if self.random.random() < 0.15:
            # Weights that are listed as inputs are not constants until a pass has made them so.
            declared += [declare(value, value.shape) for value in fixed]
        return self.model(self.nodes, declared, [declare(value, None) for value in outputs], fixed), inputs, outputs
