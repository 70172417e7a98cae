"""The conventions that the C library shares, on the drop-in and on ONNX Runtime alike."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import ARITHMETIC, COUNT, floats, model, same

import oarlock.onnxruntime

both = pytest.mark.parametrize("ort", [oarlock.onnxruntime, onnxruntime], ids=["oarlock", "onnxruntime"])

OFFSET = model("offset (float[2] x) => (float[2] y) <float[2] w = {1, 1}> { y = Add(x, w) }")
WEIGHTS = floats(5, 6)


def with_external_data():
    proto = onnx.load_from_string(OFFSET)
    (weights,) = proto.graph.initializer
    weights.ClearField("float_data")
    weights.data_location = onnx.TensorProto.EXTERNAL
    weights.external_data.add(key="location", value="w.bin")
    return proto.SerializeToString()


def weights_of(session):
    return session.run(None, {"x": floats(0, 0)})[0]


@both
def test_an_initialiser_replaces_the_models_own_and_one_that_it_lacks_is_ignored(ort):
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(WEIGHTS)
    options.add_initializer("w", value)
    options.add_initializer("of_another_model", value)
    same(weights_of(ort.InferenceSession(OFFSET, options)), WEIGHTS)


@both
def test_external_data_comes_from_tensors_from_memory_or_from_a_folder(ort, tmp_path):
    value, contents = ort.OrtValue.ortvalue_from_numpy(WEIGHTS), WEIGHTS.tobytes()
    (tmp_path / "w.bin").write_bytes(contents)
    tensors, memory, folder = (ort.SessionOptions() for _ in range(3))
    tensors.add_external_initializers(["w"], [value])
    memory.add_external_initializers_from_files_in_memory(["./w.bin"], [contents], [len(contents)])
    folder.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    for options in (tensors, memory, folder):
        same(weights_of(ort.InferenceSession(with_external_data(), options)), WEIGHTS)


@both
@pytest.mark.parametrize(("name", "array"), [("other", WEIGHTS), ("w", floats(1, 2, 3)), ("w", WEIGHTS.astype("i4"))])
def test_an_external_initialiser_must_fit_one_of_the_model(ort, name, array):
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(array)
    options.add_external_initializers([name], [value])
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.Fail):
        ort.InferenceSession(with_external_data(), options)


@both
def test_a_vector_of_one_element_does_for_a_scalar(ort):
    same(ort.InferenceSession(COUNT).run(None, {"trips": np.array([2]), "x": floats(1)}), [floats(3)])


@both
def test_a_profile_has_the_session_its_runs_and_their_nodes(ort, tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = ort.InferenceSession(ARITHMETIC, options)
    for _ in range(2):
        session.run(None, {"x": WEIGHTS[None], "y": WEIGHTS})
    path = Path(session.end_profiling())
    assert path.match("trace_????-??-??_??-??-??_*.json") and session.end_profiling() == ""
    events = json.loads(path.read_text())
    assert all({"cat", "pid", "tid", "dur", "ts", "ph", "name", "args"} == {*event} for event in events)
    phases = [event["name"] for event in events if event["cat"] == "Session"]
    assert phases.count("session_initialization") == 1 and phases.count("model_run") == 2
    nodes = [event for event in events if event["cat"] == "Node"]
    assert sorted(node["args"]["op_name"] for node in nodes) == ["Add", "Add", "Mul", "Mul"]
    for node in nodes:
        assert node["name"].endswith("_kernel_time") and node["args"]["provider"] == "CPUExecutionProvider"
        assert node["args"]["output_type_shape"] == [{"float": [1, 2]}] and node["args"]["output_size"] == "8"
