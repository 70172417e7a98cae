"""Compares Oarlock with ONNX Runtime on random networks in QDQ form. Usage: quantized_tests.py [COUNT [FIRST_SEED]].

Every scale is a power of two, so the floats between the layers are exact, and any right way of computing on bytes
gives the very levels that ONNX Runtime gets with its optimiser off.
"""

import random
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from conformance.models import reference
from shared.common import BOTH_WAYS, CheckError, run, tally


class Network:
    """A chain of layers on an image. `x` is its latest value, which has been quantised and dequantised."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.shape = [self.random.choice(sizes) for sizes in ([1, 2], [3, 8, 20], [5, 9], [6, 12])]
        self.input = self.numbers.uniform(-4, 4, self.shape).astype(np.float32)
        self.choose_levels()
        self.x = self.rounded("x")

    def constant(self, value: Any) -> str:
        name = f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def choose_levels(self) -> None:
        # A sum is rounded after its zero point is added, as ONNX Runtime's optimiser has it. An even one keeps ties.
        zero = self.random.choice([np.uint8(0), np.uint8(120), np.int8(-128), np.int8(6)])
        self.scale = np.float32(self.random.choice([1 / 32, 1 / 16, 1 / 4]))
        self.levels = [self.constant(self.scale), self.constant(zero)]

    def rounded(self, value: str) -> str:
        return self.add("DequantizeLinear", self.add("QuantizeLinear", value, *self.levels), *self.levels)

    def weights(self, shape: list[int], axis: int) -> tuple[str, Any]:
        """With their scale, which is one number or one for each position along the axis."""
        dtype, middle = self.random.choice([(np.int8, 0), (np.uint8, 128)])
        each = self.random.choice([[], [shape[axis]]])
        most = self.random.choice([10, 127])
        scale = self.numbers.choice([1 / 256, 1 / 512], each).astype(np.float32)
        zero = middle + self.numbers.integers(0, self.random.choice([1, 4]), each)
        levels = middle + self.numbers.integers(-most, most + 1, shape)
        operands = [self.constant(value) for value in (levels.astype(dtype), scale, np.asarray(zero, dtype))]
        return self.add("DequantizeLinear", *operands, axis=axis), scale


def convolution(net: Network) -> str:
    channels = net.shape[1]
    groups = net.random.choice([1, 1, channels, 2 - channels % 2])
    outputs = groups * net.random.choice([1, 2] if groups == channels else [1, 5, 16])
    taps = net.random.choice([[1, 1], [3, 3], [1, 3], [2, 2]])
    stride = net.random.choice([1, 1, 2])
    weights, scale = net.weights([outputs, channels // groups, *taps], 0)
    bias = net.constant((net.numbers.integers(-999, 999, outputs) * scale * net.scale).astype(np.float32))
    net.shape[1:] = [outputs, *(-(-size // stride) for size in net.shape[2:])]
    y = net.add("Conv", net.x, weights, bias, group=groups, strides=[stride] * 2, auto_pad="SAME_UPPER")
    return net.random.choice([y, net.add("Relu", y)])


def product(net: Network) -> str:
    depth, net.shape[3] = net.shape[3], net.random.choice([4, 17])
    return net.add("MatMul", net.x, net.weights([depth, net.shape[3]], 1)[0])


def product_with_itself(net: Network) -> str:
    net.shape[3] = net.shape[2]
    return net.add("MatMul", net.x, net.add("Transpose", net.x, perm=[0, 1, 3, 2]))


def activation(net: Network) -> str:
    return net.add("LeakyRelu", net.x, alpha=0.25)


def with_a_branch(operator: str, net: Network) -> str:
    branch = net.add("Flatten", net.x, axis=0)
    branch = net.add("Slice", branch, *(net.constant([number]) for number in (-1, -(2**60), 1, -1)))
    branch = net.add("Reshape", branch, net.constant(net.shape))
    if net.random.random() < 0.7:
        net.choose_levels()
    if operator == "Concat":
        net.shape[1] *= 2
        return net.add(operator, net.x, net.rounded(branch), axis=1)
    return net.add(operator, net.x, net.rounded(branch))


def gate(net: Network) -> str:
    return net.add("Mul", net.x, net.rounded(net.add("ReduceMax", net.x, net.constant([2, 3]))))


def pool(net: Network) -> str:
    return net.add("MaxPool", net.x, kernel_shape=[3, 3], pads=[1] * 4)


def pad(net: Network) -> str:
    net.shape[3] += 1
    return net.add("Pad", net.x, net.constant([0] * 7 + [1]), mode=net.random.choice(["constant", "edge"]))


def resize(net: Network) -> str:
    net.shape[2] *= 2
    return net.add("Resize", net.x, "", net.constant(np.array([1, 1, 2, 1], np.float32)), mode="nearest")


LAYERS: list[Callable[[Network], str]] = [
    *[convolution] * 5,
    *[partial(with_a_branch, operator) for operator in ("Add", "Mul", "Concat")],
    *(product, product_with_itself, activation, gate, pool, pad, resize),
]


def check(seed: int) -> None:
    net = Network(seed)
    for _ in range(net.random.randint(1, 5)):
        y = net.random.choice(LAYERS)(net)
        if net.random.random() < 0.7:
            net.choose_levels()
        net.x = net.rounded(y)
    inputs, outputs = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)]
        for name, shape in (("x", net.input.shape), (net.x, net.shape))
    ]
    graph = helper.make_graph(net.nodes, "network", inputs, outputs, net.constants)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), path)
        wanted = reference(path, {"x": net.input})[net.x]
        for flags in BOTH_WAYS:
            got = run(path, {"x": net.input}, *flags)[net.x]
            if not np.array_equal(got, wanted):
                raise CheckError(f"{np.count_nonzero(got != wanted)} of {wanted.size} levels differ, with {flags}")


def main(count: int = 100, first: int = 0) -> int:
    return tally("quantised", ((f"seed {seed}", partial(check, seed)) for seed in range(first, first + count)))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
