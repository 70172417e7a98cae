"""ONNX Runtime's own tools after `install()`, and what stands in for them where it is not installed."""

import textwrap
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import DIGITS, digits, model, python
from onnx import numpy_helper

import oarlock
from oarlock.onnxruntime import InferenceSession
from oarlock.onnxruntime.transformers.io_binding_helper import TypeHelper

INSTALL = "import oarlock.onnxruntime; oarlock.onnxruntime.install()\n"
STILL_SWITCHED = """
from onnxruntime.capi.onnxruntime_pybind11_state import SessionOptions
assert SessionOptions is oarlock.onnxruntime.SessionOptions
"""

LAYER = """layer (float[rows, 32] x) => (float[rows, 32] y)
<float[1] two = {2}, float epsilon = {1e-5}, int64[1] last = {-1}> {
    product = MatMul(x, weights)
    mean = ReduceMean(product, last)
    centered = Sub(product, mean)
    squares = Pow(centered, two)
    variance = ReduceMean(squares, last)
    lifted = Add(variance, epsilon)
    deviation = Sqrt(lifted)
    normal = Div(centered, deviation)
    scaled = Mul(normal, scale)
    y = Add(scaled, bias)
}"""
ROWS = {"x": np.random.default_rng(1).standard_normal((3, 32), np.float32)}


@pytest.fixture
def layer(tmp_path):
    proto = onnx.load_from_string(model(LAYER))
    random = np.random.default_rng(0)
    for name, shape in {"weights": (32, 32), "scale": 32, "bias": 32}.items():
        proto.graph.initializer.append(numpy_helper.from_array(random.standard_normal(shape, np.float32), name))
    onnx.save(proto, tmp_path / "layer.onnx")
    return tmp_path / "layer.onnx"


def convert(program, source, target, before=""):
    """Runs a tool from `sys.argv[1]` to `sys.argv[2]` after `install()`, and gives the operators of its result."""
    python(before + INSTALL + textwrap.dedent(program) + STILL_SWITCHED, source, target)
    return {node.op_type for node in onnx.load(target).graph.node}


def distance(first, second, inputs):
    """Between two models' first outputs, as a share of the largest element."""
    wanted, got = (InferenceSession(path).run(None, inputs)[0] for path in (first, second))
    return np.abs(got - wanted).max() / np.abs(wanted).max()


def test_dynamic_quantisation(layer, tmp_path):
    program = """
        from onnxruntime.quantization import quantize_dynamic
        quantize_dynamic(*sys.argv[1:])
    """
    assert "MatMulInteger" in convert(program, layer, tmp_path / "bytes.onnx")
    assert distance(layer, tmp_path / "bytes.onnx", ROWS) < 0.03


@pytest.mark.parametrize("method", ["MinMax", "Percentile"])
def test_static_quantisation_calibrates_on_oarlock(method, tmp_path):
    program = f"""
        from helpers import digits
        from onnxruntime.quantization import CalibrationDataReader, CalibrationMethod, quantize_static

        class Reader(CalibrationDataReader):
            batches = [digits()]

            def get_next(self):
                return self.batches.pop() if self.batches else None

        quantize_static(*sys.argv[1:], Reader(), calibrate_method=CalibrationMethod.{method})
        assert sys.modules["onnxruntime.quantization.calibrate"].onnxruntime is oarlock.onnxruntime
    """
    assert "QuantizeLinear" in convert(program, DIGITS, tmp_path / "bytes.onnx")
    assert distance(DIGITS, tmp_path / "bytes.onnx", digits()) < 0.1


@pytest.mark.parametrize("before", ["", "import onnxruntime\n"])
def test_weights_are_rounded_to_4_bits_by_onnx_runtimes_own_function(before, layer, tmp_path):
    program = """
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
        quantizer = MatMulNBitsQuantizer(sys.argv[1], block_size=16)
        quantizer.process()
        quantizer.model.save_model_to_file(sys.argv[2])
    """
    assert "MatMulNBits" in convert(program, layer, tmp_path / "nibbles.onnx", before)
    assert distance(layer, tmp_path / "nibbles.onnx", ROWS) < 0.2


def test_the_transformers_optimiser(layer, tmp_path):
    program = """
        from onnxruntime.transformers.optimizer import optimize_model
        from types import SimpleNamespace
        # The tool imports PyTorch only to ask which GPUs it was built for.
        sys.modules.setdefault("torch", SimpleNamespace(version=SimpleNamespace(cuda=None, hip=None)))
        optimize_model(sys.argv[1], "bert").save_model_to_file(sys.argv[2])
    """
    assert "LayerNormalization" in convert(program, layer, tmp_path / "fused.onnx")
    assert distance(layer, tmp_path / "fused.onnx", ROWS) < 1e-5


def test_symbolic_shapes_and_the_preparation_for_quantising(layer, tmp_path):
    program = """
        from onnxruntime.quantization import quant_pre_process
        quant_pre_process(*sys.argv[1:])
    """
    convert(program, layer, tmp_path / "shaped.onnx")
    shapes = {
        value.name: value.type.tensor_type.shape for value in onnx.load(tmp_path / "shaped.onnx").graph.value_info
    }
    assert [axis.dim_param or axis.dim_value for axis in shapes["mean"].dim] == ["rows", 1]


def test_without_onnx_runtime_optimums_import_works_and_the_tools_are_absent(tmp_path):
    for package in Path(np.__file__).parents[1].glob("numpy*"):
        (tmp_path / package.name).symlink_to(package)
    program = f"""
        import importlib.util
        sys.path[:] = [*sys.argv[1:], *(folder for folder in sys.path if "site-packages" not in folder)]
        assert importlib.util.find_spec("onnxruntime") is None
        {INSTALL}
        from onnxruntime.capi import _pybind_state
        from onnxruntime.transformers.io_binding_helper import TypeHelper
        assert importlib.util.find_spec("onnxruntime.quantization") is None
        assert not hasattr(_pybind_state, "quantize_matmul_4bits")
        print(TypeHelper.ort_type_to_numpy_type("tensor(float)").__name__)
    """
    assert python(program, tmp_path, Path(oarlock.__file__).parents[1]) == "float32"


def test_the_type_helper_translates_a_sessions_types():
    session = InferenceSession(model("cast (int64[2] x) => (float16[2] y) { y = Cast <to = 10> (x) }"))
    assert TypeHelper.get_input_type(session, "x") == "tensor(int64)"
    assert TypeHelper.get_io_numpy_type_map(session) == {"x": np.int64, "y": np.float16}
    assert TypeHelper.get_io_onnx_type_map(session) == {"x": onnx.TensorProto.INT64, "y": onnx.TensorProto.FLOAT16}
    with pytest.raises(ValueError, match='no "x"'):
        TypeHelper.get_output_type(session, "x")
    for text in ("tensor(string)", "seq(tensor(float))"):
        with pytest.raises(ValueError, match="tensor"):
            TypeHelper.ort_type_to_numpy_type(text)
