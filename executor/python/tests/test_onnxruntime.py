"""The drop-in, beside ONNX Runtime itself."""

import queue

import numpy as np
import onnx
import onnxruntime as real
import pytest
from helpers import ARITHMETIC, COUNT, DIGITS, LOOK_UP, NOISE, THRICE, Foreign, digits, floats, model, python, same

import oarlock
import oarlock.onnxruntime as ort
from oarlock.onnxruntime import backend

X, Y = floats([1, 2], [3, 4]), floats(10, 20)
FEED = {"x": X, "y": Y}
DESCRIBED = model(
    """described (float[batch, 2, ?] x, seq(int64[2]) items, optional(double) maybe, float[1] scale = {2})
        => (float[batch, 2, ?] y, seq(int64[2]) more, bool has)
        { y = Mul(x, scale) more = Identity(items) has = OptionalHasElement(maybe) }""",
    producer_name="tests",
    doc_string="Has a value of each kind.",
    properties={"labels": "cat\ndog"},
)

either = pytest.mark.parametrize("runtime", [real, ort], ids=["theirs", "ours"])


def test_a_model_is_described_alike():
    def describe(runtime):
        session = runtime.InferenceSession(DESCRIBED)
        groups = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
        metadata = session.get_modelmeta()
        return (
            [[(value.name, value.type, value.shape) for value in group] for group in groups],
            {name: getattr(metadata, name) for name in dir(real.ModelMetadata) if not name.startswith("_")},
            session.get_providers(),
        )

    assert describe(ort) == describe(real)


def test_enums_and_default_options_are_alike():
    for name in ("ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel", "OrtAllocatorType", "OrtMemType"):
        ours, theirs = ({k: int(v) for k, v in getattr(side, name).__members__.items()} for side in (ort, real))
        assert ours == theirs
    for name in ("SessionOptions", "RunOptions"):
        ours, theirs = getattr(ort, name)(), getattr(real, name)()
        for setting in (key for key in dir(theirs) if key[0] != "_" and not callable(getattr(theirs, key))):
            value = getattr(theirs, setting)
            assert getattr(ours, setting) == getattr(value, "value", value), setting


def test_a_real_model_gives_the_same_results():
    ours, theirs = (side.InferenceSession(DIGITS).run(None, digits())[0] for side in (ort, real))
    np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True)


@either
def test_outputs_come_in_the_order_asked_for(runtime):
    session = runtime.InferenceSession(ARITHMETIC)
    same(session.run(["product", "sum"], FEED), [X * Y, X + Y])
    same(session.run([], {"x": X.tolist(), "y": runtime.OrtValue.ortvalue_from_numpy(Y)}), [X + Y, X * Y])


@either
def test_a_default_may_be_overridden_and_an_optional_left_out(runtime):
    session, feed = runtime.InferenceSession(DESCRIBED), {"x": X[None], "items": [np.array([1, 2])]}
    for extra, scale in (({}, 2), ({"scale": floats(3), "maybe": np.array(1.0)}, 3), ({}, 2)):
        y, more, has = session.run(None, feed | extra)
        same(y, X[None] * scale)
        same(more, feed["items"])
        assert has == ("maybe" in extra)


@either
def test_failures_are_of_the_same_classes(runtime, tmp_path):
    errors, session = runtime.capi.onnxruntime_pybind11_state, runtime.InferenceSession(LOOK_UP)
    good = {"table": Y, "at": np.array([1])}
    for kind, fail in [
        (errors.NoSuchFile, lambda: runtime.InferenceSession(tmp_path / "absent.onnx")),
        (errors.InvalidProtobuf, lambda: runtime.InferenceSession(b"<html>")),
        (ValueError, lambda: session.run(None, {"table": Y})),
        (errors.InvalidArgument, lambda: session.run(None, good | {"other": Y})),
        (errors.InvalidArgument, lambda: session.run(None, good | {"at": Y})),
        (errors.InvalidArgument, lambda: session.run(None, good | {"at": np.array([2])})),
        (errors.InvalidArgument, lambda: session.run(["other"], good)),
    ]:
        with pytest.raises(kind):
            fail()
    same(session.run(None, good), [floats(20)])


@either
def test_terminate_stops_runs_until_it_is_cleared(runtime):
    session, options = runtime.InferenceSession(COUNT), runtime.RunOptions()
    options.terminate = True
    with pytest.raises(runtime.capi.onnxruntime_pybind11_state.Fail):
        session.run(None, THRICE, options)
    options.terminate = False
    same(session.run(None, THRICE, options), [floats(4)])


@either
def test_each_run_draws_new_random_values(runtime):
    session = runtime.InferenceSession(NOISE)
    assert (session.run(None, {"x": Y})[0] != session.run(None, {"x": Y})[0]).all()


@either
def test_bound_memory_is_read_and_written_in_place(runtime):
    session, x, y, target = runtime.InferenceSession(ARITHMETIC), X.copy(), Y.copy(), np.zeros_like(X)
    binding, value = session.io_binding(), runtime.OrtValue.ortvalue_from_numpy(y)
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_ortvalue_input("y", value)
    binding.bind_output("product", "cpu", 0, np.float32, target.shape, target.ctypes.data)
    binding.bind_output("sum")
    for _ in range(2):
        session.run_with_iobinding(binding)
        same(target, x * y)
        same(binding.copy_outputs_to_cpu(), [x * y, x + y])
        assert binding.get_outputs()[0].data_ptr() == target.ctypes.data
        x += 1
        value.update_inplace(y * 2)


@either
def test_a_value_describes_and_shares_its_memory(runtime):
    for value in (runtime.OrtValue.ortvalue_from_numpy(X), runtime.OrtValue.from_dlpack(Foreign(X))):
        assert (value.shape(), value.data_type(), value.element_type()) == ([2, 2], "tensor(float)", 1)
        assert (value.device_name(), value.tensor_size_in_bytes(), value.is_tensor()) == ("cpu", 16, True)
        assert value.data_ptr() == X.ctypes.data
    feed = {"x": value, "y": runtime.OrtValue.ortvalue_from_numpy(Y)}
    same(runtime.InferenceSession(ARITHMETIC).run_with_ort_values(["sum"], feed)[0].numpy(), X + Y)


def test_a_bound_output_of_the_wrong_shape_is_refused():
    session = ort.InferenceSession(ARITHMETIC)
    binding = session.io_binding()
    for name, array in FEED.items():
        binding.bind_cpu_input(name, array)
    binding.bind_ortvalue_output("sum", ort.OrtValue.ortvalue_from_shape_and_type([1, 2], np.float32))
    with pytest.raises(oarlock.InputError, match=r"is f32\[2, 2\], but its buffer is f32\[1, 2\]"):
        session.run_with_iobinding(binding)


def test_an_asynchronous_run_calls_back():
    session, calls = ort.InferenceSession(ARITHMETIC), queue.SimpleQueue()
    session.run_async(["sum"], FEED, lambda *call: calls.put(call), "mine")
    outputs, *rest = calls.get()
    same(outputs, [X + Y])
    assert rest == ["mine", ""]
    session.run_async(None, {}, lambda *call: calls.put(call), None)
    assert "are missing" in calls.get()[2]


def test_options_that_tune_or_approximate_are_accepted_and_those_that_change_results_are_not():
    options = ort.SessionOptions()
    options.execution_mode, options.enable_cpu_mem_arena = ort.ExecutionMode.ORT_PARALLEL, False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("optimization.enable_gelu_approximation", "1")
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    with pytest.raises(NotImplementedError, match='supports only "BNSH"'):
        options.add_session_config_entry("session.gqa_value_layout", "BNHS")
    with pytest.warns(UserWarning, match="CoreMLExecutionProvider is not available"):
        session = ort.InferenceSession(ARITHMETIC, options, ["CoreMLExecutionProvider", "CPUExecutionProvider"])
    tiny = floats(1e-40, 2e-40)
    same(session.run(["sum"], {"x": tiny[None], "y": tiny}), [tiny[None] * 2])


def test_the_copy_of_a_model_appears_whole_or_not_at_all(tmp_path):
    pytest.importorskip("resource")
    options, copy = ort.SessionOptions(), tmp_path / "copy.onnx"
    options.optimized_model_filepath = str(copy)
    ort.InferenceSession(ARITHMETIC, options)
    program = """
        import resource, oarlock.onnxruntime as ort
        from helpers import DIGITS
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        try:
            ort.InferenceSession(DIGITS, ort.SessionOptions(optimized_model_filepath=sys.argv[1]))
        except OSError as error:
            print(error.strerror)
    """
    assert python(program, copy) == "File too large"
    assert [*tmp_path.iterdir()] == [copy] and copy.read_bytes() == ARITHMETIC


def test_an_unsupported_model_is_not_implemented():
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.NotImplemented, match="NoSuchOperator"):
        ort.InferenceSession(model("unknown (float[1] x) => (float[1] y) { y = NoSuchOperator(x) }"))


def test_install_switches_every_way_of_importing():
    program = """
        import importlib.metadata, importlib.util, oarlock.onnxruntime as ours
        ours.install()
        ours.install()
        import onnxruntime
        from onnxruntime import InferenceSession
        from onnxruntime.capi.onnxruntime_pybind11_state import Fail
        from onnxruntime.backend import prepare
        assert onnxruntime is ours and InferenceSession is ours.InferenceSession
        assert Fail is ours.capi.onnxruntime_pybind11_state.Fail
        assert importlib.util.find_spec("onnxruntime").origin == ours.__file__
        assert importlib.metadata.version("onnxruntime") == ours.__version__
        print(onnxruntime.get_build_info())
    """
    assert python(program).startswith("Oarlock")


def test_a_late_install_warns():
    program = """
        import warnings, onnxruntime, oarlock.onnxruntime as ours
        with warnings.catch_warnings(record=True) as caught:
            ours.install()
        from onnxruntime.capi.onnxruntime_pybind11_state import SessionOptions
        assert SessionOptions is ours.SessionOptions
        print(caught[0].message)
    """
    assert "was imported before install()" in python(program)


def test_the_back_end_runs_models_and_nodes():
    proto = onnx.load_from_string(ARITHMETIC)
    assert backend.is_compatible(proto)
    assert not backend.is_compatible(b"<html>")
    assert not backend.supports_device("TPU")
    same(backend.prepare(proto).run([X, Y])["product"], X * Y)
    same(backend.run_model(proto, FEED)[0], X + Y)
    same(backend.run_node(onnx.helper.make_node("Sub", ["a", "b"], ["c"]), [X, Y])[0], X - Y)
