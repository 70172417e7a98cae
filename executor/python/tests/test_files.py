"""A session is the model that it loaded, whatever becomes of the files."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import ARITHMETIC, floats, model, python

import oarlock.onnxruntime as ort

# More floats than are copied to memory when a model is opened.
MANY = 5 << 18


def save(folder: Path, weight: float, *, is_external: bool) -> Path:
    """Saves a model that adds `weight` and `offset`, which has a default, to `x`."""
    graph = "add (float[1] x, float[1] offset = {0}) => (float[n] y) { sum = Add(x, w) y = Add(sum, offset) }"
    proto = onnx.load_from_string(model(graph))
    weights = np.full(MANY, weight, np.float32)
    tensor = onnx.numpy_helper.from_array(weights, "w")
    folder.mkdir(exist_ok=True)
    if is_external:
        onnx.external_data_helper.set_external_data(tensor, "data")
        tensor.ClearField("raw_data")
        weights.tofile(folder / "data")
    proto.graph.initializer.append(tensor)
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize("clear", [shutil.rmtree, lambda _: None], ids=["replaced", "overwritten"])
def test_compiling_again_gives_the_same_model(
    tmp_path: Path, clear: Callable[[Path], None], *, is_external: bool
) -> None:
    session = ort.InferenceSession(save(tmp_path, 1, is_external=is_external))
    clear(tmp_path)
    save(tmp_path, 2, is_external=is_external)
    session.set_providers(["CPUExecutionProvider"])
    assert session.run(None, {"x": floats(0), "offset": floats(10)})[0][-1] == 11


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
@pytest.mark.parametrize(
    "before_the_fork",
    [
        "shutil.copyfile(other, path)",
        # A pipeline that is in use at the fork is compiled again in the child.
        "os.replace(other, path); stream = pipeline.stream(itertools.repeat(inputs)); next(stream)",
    ],
    ids=["idle", "streaming"],
)
def test_a_forked_pipeline_is_the_same_model(tmp_path: Path, before_the_fork: str) -> None:
    program = f"""
        import itertools, os, shutil, oarlock
        path, other = sys.argv[1:]
        pipeline = oarlock.Pipeline(path)
        inputs = dict(x=[0])
        {before_the_fork}
        if os.fork():
            os.wait()
        else:
            print(pipeline.run(inputs)["y"][-1])
    """
    paths = [save(tmp_path / str(weight), weight, is_external=False) for weight in (1, 2)]
    assert python(program, *paths) == "1.0"


def test_the_copy_of_a_model_has_its_own_weights(tmp_path: Path) -> None:
    neighbour = save(tmp_path, 2, is_external=True)
    copy = tmp_path / "copy.onnx"
    options = ort.SessionOptions(optimized_model_filepath=str(copy))
    ort.InferenceSession(save(tmp_path / "source", 1, is_external=True), options)
    shutil.rmtree(tmp_path / "source")
    onnx.checker.check_model(copy)
    assert [ort.InferenceSession(path).run(None, {"x": floats(0)})[0][-1] for path in (copy, neighbour)] == [1, 2]


def test_the_log_says_what_was_read(tmp_path: Path) -> None:
    path = tmp_path / "model.onnx"
    path.write_bytes(ARITHMETIC)
    program = "import os, oarlock; os.dup2(1, 2); oarlock.Executor(sys.argv[1])"
    assert f'read a model path="{path}"' in python(program, path, env=os.environ | {"OARLOCK_LOG": "info"})
    assert python(program, path, env=os.environ | {"OARLOCK_LOG": ""}) == ""
