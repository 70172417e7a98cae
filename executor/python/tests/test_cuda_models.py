"""Whole 16-bit models on a GPU, against the CPU. None of their work may take a slower way."""

import itertools
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import oarlock
import oarlock.onnxruntime as ort

pytestmark = pytest.mark.skipif(ort.get_device() != "GPU", reason="it needs a GPU or the stand-in")

# As a share of the largest output: twenty times what one rounding can change.
TOLERANCES = {TensorProto.FLOAT16: 20 * 2**-11, TensorProto.BFLOAT16: 20 * 2**-8}
both_types = pytest.mark.parametrize("half", TOLERANCES, ids=["f16", "bf16"])


class Graph:
    """Builds a model with seeded weights of one type."""

    def __init__(self, half):
        self.half, self.dtype = half, helper.tensor_dtype_to_np_dtype(half)
        self.random, self.numbers = np.random.default_rng(0), itertools.count()
        self.nodes, self.weights = [], []

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{next(self.numbers)}"))
        return self.weights[-1].name

    def normal(self, *shape, mean=0.0, spread=1.0):
        return self.constant(self.random.normal(mean, spread, shape).astype(self.dtype))

    def add(self, operator, *inputs, outputs=None, **attributes):
        outputs = outputs or [f"v{next(self.numbers)}"]
        self.nodes.append(helper.make_node(operator, inputs, outputs, **attributes))
        return outputs[0]

    def linear(self, x, inputs, outputs):
        return self.add("MatMul", x, self.normal(inputs, outputs, spread=inputs**-0.5))

    def finish(self, inputs, outputs):
        ports = ([helper.make_tensor_value_info(*port) for port in side] for side in (inputs, outputs))
        graph = helper.make_graph(self.nodes, "model", *ports, self.weights)
        opsets = [helper.make_opsetid("", 22), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def resnet18(half):
    graph = Graph(half)

    def convolve(x, inputs, outputs, taps, stride):
        weights = graph.normal(outputs, inputs, taps, taps, spread=(inputs * taps**2) ** -0.5)
        x = graph.add("Conv", x, weights, strides=[stride] * 2, pads=[taps // 2] * 4)
        statistics = [graph.normal(outputs, mean=mean, spread=0.1) for mean in (1, 0, 0, 1)]
        return graph.add("BatchNormalization", x, *statistics)

    x = graph.add("Relu", convolve("x", 3, 64, 7, 2))
    x = graph.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for inputs, outputs in itertools.pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512]):
        stride = outputs // inputs
        inner = convolve(graph.add("Relu", convolve(x, inputs, outputs, 3, stride)), outputs, outputs, 3, 1)
        x = graph.add("Relu", graph.add("Add", inner, x if stride == 1 else convolve(x, inputs, outputs, 1, stride)))
    features = graph.add("Flatten", graph.add("GlobalAveragePool", x))
    graph.add("Gemm", features, graph.normal(1000, 512, spread=0.05), graph.normal(1000), outputs=["y"], transB=1)
    return graph.finish([("x", half, [1, 3, None, None])], [("y", half, [1, 1000])])


CACHES = [f"{layer}.{part}" for layer in range(2) for part in ("key", "value")]


def decoder(half):
    """Two layers of Llama, in the operators that onnxruntime-genai's builder writes."""
    graph = Graph(half)
    microsoft = {"domain": "com.microsoft"}
    totals = graph.add("ReduceSum", "mask", graph.constant([1]), keepdims=0)
    last = graph.add("Cast", graph.add("Sub", totals, graph.constant(1)), to=TensorProto.INT32)
    length = graph.add("Cast", graph.add("Gather", graph.add("Shape", "mask"), graph.constant(1)), to=TensorProto.INT32)
    angles = np.outer(np.arange(64), 0.3 ** np.arange(8))
    tables = [graph.constant(function(angles).astype(graph.dtype)) for function in (np.cos, np.sin)]

    def add_and_normalize(residual, update, name):
        scale = graph.normal(64, mean=1, spread=0.1)
        outputs = [f"{name}.normal", "", "", name]
        return name, graph.add(
            "SkipSimplifiedLayerNormalization", residual, update, scale, outputs=outputs, **microsoft
        )

    residual = graph.add("Gather", graph.normal(100, 64), "ids")
    x = graph.add("SimplifiedLayerNormalization", residual, graph.normal(64, mean=1, spread=0.1))
    for layer in range(2):
        parts = [graph.linear(x, 64, width) for width in (64, 32, 32)]
        pasts, presents = ([f"{when}.{layer}.{part}" for part in ("key", "value")] for when in ("past", "present"))
        settings = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "outputs": [f"mixed{layer}", *presents]}
        mixed = graph.add("GroupQueryAttention", *parts, *pasts, last, length, *tables, **settings, **microsoft)
        residual, x = add_and_normalize(residual, graph.linear(mixed, 64, 64), f"attended{layer}")
        gate, up = graph.linear(x, 64, 128), graph.linear(x, 64, 128)
        gated = graph.add("Mul", graph.add("Mul", gate, graph.add("Sigmoid", gate)), up)
        residual, x = add_and_normalize(residual, graph.linear(gated, 128, 64), f"layer{layer}")
    graph.add("Identity", graph.linear(x, 64, 100), outputs=["logits"])
    inputs = [(name, TensorProto.INT64, [1, None]) for name in ("ids", "mask")]
    pasts, presents = ([(f"{when}.{name}", half, [1, 2, None, 16]) for name in CACHES] for when in ("past", "present"))
    return graph.finish(inputs + pasts, [("logits", half, [1, None, 100]), *presents])


def assert_close(got, wanted, half):
    assert got.dtype == wanted.dtype
    got, wanted = got.astype(np.float32), wanted.astype(np.float32)
    assert np.abs(got - wanted).max() <= TOLERANCES[half] * np.abs(wanted).max()


def assert_nothing_fell_back(executor):
    counts = dict(executor.statistics().device)
    del counts["graphs_captured"]
    assert not any(counts.values()), counts


def check(model, inputs, output, half):
    """Gives the number of kernels of each operation."""
    gpu, profile = oarlock.Executor(model, device="cuda:0"), oarlock.Profile()
    first = gpu.run(inputs, profile=profile)[output]
    assert_close(first, oarlock.Executor(model).run(inputs)[output], half)
    for _ in range(2):
        assert gpu.run(inputs)[output].tobytes() == first.tobytes()
    assert gpu.statistics().device["graphs_captured"] == 1
    assert_nothing_fell_back(gpu)
    return Counter(span.operation for span in profile.spans())


@both_types
def test_resnet(half):
    x = np.random.default_rng(1).normal(size=(1, 3, 32, 40)).astype(helper.tensor_dtype_to_np_dtype(half))
    operations = check(resnet18(half), {"x": x}, "y", half)
    assert (operations["conv"], operations["cast"]) == (20, 0), operations


def test_minilm():
    zoo = pytest.importorskip("shared.zoo", reason="it is downloaded by `cargo xtask`")
    from onnxruntime.transformers.float16 import convert_float_to_float16

    minilm = zoo.ZOO["minilm-16"]
    model = convert_float_to_float16(onnx.load(minilm.fetch())).SerializeToString()
    operations = check(model, minilm.feeds()[0], "last_hidden_state", TensorProto.FLOAT16)
    assert operations["attention"] == 6, operations
    assert operations["cast"] <= 2, operations


@both_types
def test_a_decoder_appends_in_place_and_plans_no_step_again(half):
    carry = {f"present.{name}": f"past.{name}" for name in CACHES}
    gpu, cpu = (oarlock.Executor(decoder(half), device=device, carry=carry) for device in ("cuda:0", "cpu"))
    scopes = {gpu: oarlock.Scope(), cpu: oarlock.Scope()}
    for scope, name in itertools.product(scopes.values(), CACHES):
        scope[f"past.{name}"] = np.zeros((1, 2, 0, 16), helper.tensor_dtype_to_np_dtype(half))
    misses = []
    for start, end in itertools.pairwise([0, *range(32, 41)]):
        inputs = {"ids": 2 * np.arange(start, end)[None], "mask": np.ones((1, end), np.int64)}
        got, wanted = (side.run(inputs, outputs=["logits"], scope=scope)["logits"] for side, scope in scopes.items())
        assert_close(got, wanted, half)
        misses.append(gpu.statistics().plan_misses)
    # The caches have an eighth to spare, so the 37th token moves them to larger ones, which get a plan of their own.
    assert misses[2] == misses[4] < misses[6] == misses[8]
    assert gpu.statistics().state_bytes > 0
    assert_close(*(scope["past.1.key"] for scope in scopes.values()), half)
    assert_nothing_fell_back(gpu)
