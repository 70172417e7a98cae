"""Loading, options, and what goes with a run."""

import json
import os
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest
from helpers import (
    ARITHMETIC,
    COUNT,
    DIGITS,
    ENDLESS,
    LOOK_UP,
    NOISE,
    THRICE,
    TOTAL,
    digits,
    floats,
    model,
    python,
    same,
)

import oarlock


def command(*arguments):
    words = [sys.executable, "-m", "oarlock", *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, check=False)


def test_a_path_bytes_and_the_command_give_the_same_bits(tmp_path):
    np.savez(tmp_path / "in.npz", **digits())
    assert command("run", DIGITS, "--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz").returncode == 0
    for source in (DIGITS, str(DIGITS), DIGITS.read_bytes(), memoryview(DIGITS.read_bytes())):
        outputs = oarlock.Executor(source).run(digits())
        same(outputs["probabilities"], np.load(tmp_path / "out.npz")["probabilities"])


def test_a_hub_address_is_found_in_the_hubs_cache(tmp_path):
    repository, commit = tmp_path / "models--owner--name", "0" * 40
    for name, content in {"refs/main": commit.encode(), f"snapshots/{commit}/total.onnx": TOTAL}.items():
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_bytes(content)
    program = """
        import oarlock
        print(oarlock.Executor("hf://owner/name/total.onnx").run({"x": [1], "total": [2]})["sum"])
        try:
            oarlock.Executor("hf://owner/name/\\x1b.onnx")
        except oarlock.ModelError as error:
            print(error)
    """
    printed = python(program, env=os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"})
    assert (
        printed.startswith('[3.]\ncannot fetch "\\u{1b}.onnx" of owner/name: it is not in the cache')
        and "\x1b" not in printed
    )


def test_a_model_describes_itself():
    executor = oarlock.Executor(ARITHMETIC)
    assert [(port.name, port.shape) for port in executor.inputs] == [("x", ("rows", 2)), ("y", (2,))]
    assert executor.outputs[1] == oarlock.Port(name="product", dtype="float32", shape=("rows", 2))
    assert executor.metadata.graph_name == "both"


UNKNOWN = model("unknown (float[1] x) => (float[1] y) { y = NoSuchOperator(x) }")


@pytest.mark.parametrize(
    ("content", "inputs", "kind"),
    [
        (None, {}, oarlock.ModelError),
        (b"<html>", {}, oarlock.ModelError),
        (UNKNOWN, {}, oarlock.ModelError),
        (LOOK_UP, {"table": floats(1), "at": np.array([3])}, oarlock.InstructionError),
        (ARITHMETIC, {"x": floats([1, 2, 3]), "y": floats(1, 2)}, oarlock.InputError),
    ],
    ids=["missing", "damaged", "unsupported", "index", "shape"],
)
def test_an_exception_has_the_commands_message(tmp_path, content, inputs, kind):
    path = tmp_path / "model.onnx"
    if content:
        path.write_bytes(content)
    np.savez(tmp_path / "in.npz", **inputs)
    with pytest.raises(kind) as caught:
        oarlock.Executor(path).run(inputs)
    done = command("run", path, "--inputs", tmp_path / "in.npz")
    assert (done.returncode, done.stderr) == (1, f"error: {caught.value}\n")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (kind, str(caught.value))


def test_names_in_exceptions_cannot_control_the_terminal():
    name, proto = "\x1b[2J\x9b\u202e", onnx.load_from_string(model("pass (seq(float[]) x) => (seq(float[]) x) {}"))
    proto.graph.input[0].name = proto.graph.output[0].name = name
    executor = oarlock.Executor(proto.SerializeToString())
    for inputs, outputs in [({}, None), ({name: 1}, None), ({name: [[None]]}, None), ({name: []}, ["other"])]:
        with pytest.raises(oarlock.InputError) as caught:
            executor.run(inputs, outputs=outputs)
        assert "[2J" in str(caught.value) and str(caught.value).replace("\n", "").isprintable()


def test_wrong_usage_of_the_command_exits_with_2():
    assert command("run").returncode == 2
    assert command("--version").stdout == f"oarlock {oarlock.__version__}\n"


@pytest.mark.parametrize(
    "options",
    [
        {"threads": -1},
        {"mode": "fast"},
        {"device": "tpu"},
        {"memory_limit": "lots"},
        {"memory_limit": -1},
        {"seed": -1},
    ],
)
def test_a_bad_option_is_refused(options):
    with pytest.raises(oarlock.InputError):
        oarlock.Executor(TOTAL, **options)


def test_a_scope_carries_state_and_changes_only_on_success():
    executor, root = oarlock.Executor(TOTAL, carry={"sum": "total"}), oarlock.Scope()
    root["total"] = floats(100)
    child = root.child()
    for wanted in (102, 104):
        result = executor.run({"x": [2]}, scope=child)["sum"]
        same(result, floats(wanted))
        result[:] = 0
    with pytest.raises(oarlock.InstructionError, match="NaN"):
        executor.run({"x": [np.inf], "total": [-np.inf]}, scope=child, check_finite=True)
    same(child["total"], floats(104))
    del child["total"]
    same(child["total"], floats(100))
    assert "other" not in child
    with pytest.raises(KeyError):
        child["other"]


def test_a_budget_refuses_only_the_run_that_is_too_large():
    executor = oarlock.Executor(ARITHMETIC, memory_limit="1MiB")
    with pytest.raises(oarlock.OutOfMemoryError, match=r"the limit is 1\.0 MiB"):
        executor.run({"x": np.ones((2**18, 2), np.float32), "y": [1, 2]})
    same(executor.run({"x": [[1, 1]], "y": [1, 2]})["sum"], floats([2, 3]))
    assert executor.statistics().live_bytes == 0


def test_a_timeout_ends_a_run():
    executor = oarlock.Executor(COUNT)
    with pytest.raises(TimeoutError, match="time limit"):
        executor.run(ENDLESS, timeout=0.01)
    same(executor.run(THRICE, timeout=float("inf"))["y"], floats(4))
    with pytest.raises(oarlock.InputError):
        executor.run(THRICE, timeout=-1)


def test_a_seed_decides_random_values():
    executor, x = oarlock.Executor(NOISE, seed=5), {"x": np.zeros(8, np.float32)}
    same(executor.run(x)["y"], executor.run(x, seed=5)["y"])
    assert (executor.run(x)["y"] != executor.run(x, seed=6)["y"]).all()


def test_a_profile_names_nodes_and_is_saved_as_a_trace(tmp_path):
    profile = oarlock.Profile()
    oarlock.Executor(LOOK_UP).run({"table": [1, 2], "at": [1]}, profile=profile)
    assert [(span.operation, span.nodes) for span in profile.spans()] == [("gather", ["lookup"])]
    profile.save(tmp_path / "trace.json")
    assert "lookup" in json.dumps(json.loads((tmp_path / "trace.json").read_text())["traceEvents"])
    with pytest.raises(OSError, match="absent"):
        profile.save(tmp_path / "absent/trace.json")
