"""Drives Oarlock's C library and the real one through the calls of `executor/c/tests/calls.cc`, and compares.

`c_calls.py LIBRARY [RUNNER...]` starts Oarlock's side through the runner, such as Valgrind.
"""

import difflib
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, parser

from shared.c_library import ROOT, compile_cpp, real_library
from shared.common import CheckError, tally

GRAPHS = {
    "arithmetic": """(float[rows, 2] x, float[2] y) => (float[rows, 2] sum, float[rows, 2] product) {
        sum = Add(x, y)
        product = Mul(x, y)
    }""",
    "default": "(float[2] x, float[2] w = {1, 1}) => (float[2] y) { y = Add(x, w) }",
    "unranked": "(float[] x) => (float[] y) { y = Identity(x) }",
    "unknown": "(float[1] x) => (float[1] y) { y = mine.Unheard(x) }",
    "fallible": """(float[n] x, int64[1] at, int64[1] shape) => (float[1] found, float[m] reshaped) {
        found = Gather(x, at)
        reshaped = Reshape(x, shape)
    }""",
    "nibbles": """(int4[4] x) => (float[4] wide, int4[4] narrow) <float scale = {2}, int4 zero = {0}> {
        wide = DequantizeLinear(x, scale)
        size = Abs(wide)
        narrow = QuantizeLinear(size, scale, zero)
    }""",
    "strings": "(string[n] x) => (string[m] y) { y = Concat <axis = 0> (x, x) }",
    "sequence": """(seq(float[n]) x) => (seq(float[m]) y) {
        whole = ConcatFromSequence <axis = 0> (x)
        y = SequenceInsert(x, whole)
    }""",
    "zip": """(map(string, float) x) => (seq(map(int64, float)) y) {
        row = ai.onnx.ml.DictVectorizer <string_vocabulary = ["a", "b"]> (x)
        y = ai.onnx.ml.ZipMap <classlabels_int64s = [7, 3]> (row)
    }""",
    "optional": """(optional(float[1]) x) => (bool has, optional(float[1]) y) {
        has = OptionalHasElement(x)
        y = Identity(x)
    }""",
    "count": """(int64 trips, float[1] x) => (float[1] y) {
        y = Loop(trips, "", x) <body = step (int64 trip, bool going, float[1] total) => (bool more, float[1] next) {
            more = Identity(going)
            next = Add(total, x)
        }>
    }""",
}


def parse(name: str, graph: str) -> onnx.ModelProto:
    return parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml" : 3, "mine" : 1]> {name} {graph}')


def write_models(folder: Path) -> None:
    models = {name: parse(name, graph) for name, graph in GRAPHS.items()}
    described = models["arithmetic"]
    described.MergeFrom(
        onnx.ModelProto(producer_name="maker", domain="org.example", model_version=3, doc_string="On it")
    )
    described.graph.doc_string = "On its graph"
    helper.set_model_props(described, {"labels": "cat dog"})
    for name, model in models.items():
        onnx.save(model, folder / f"{name}.onnx")
    (folder / "garbage.onnx").write_text("no model")

    external = parse("external", "(float[2] x) => (float[2] y) { y = Add(x, w) }")
    weights = external.graph.initializer.add(name="w", dims=[2], data_type=onnx.TensorProto.FLOAT)
    weights.data_location = onnx.TensorProto.EXTERNAL
    weights.external_data.add(key="location", value="w.bin")
    (folder / "weights").mkdir()
    (folder / "weights/external.onnx").write_bytes(external.SerializeToString())
    (folder / "weights/w.bin").write_bytes(np.array([8, 9], np.float32).tobytes())


def transcript(folder: str, *command: str | Path) -> list[str]:
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=False)
    lines = done.stdout.splitlines()
    if done.returncode != 0:
        raise CheckError(f"{command[-1]} ended with {done.returncode}, after {lines[-2:]}")
    return lines


def main(library: Path, runner: list[str]) -> int:
    program = compile_cpp(ROOT / "executor/c/tests/calls.cc", is_linked=False)
    with tempfile.TemporaryDirectory() as folder:
        write_models(Path(folder))

        def compare() -> str:
            real = transcript(folder, program, real_library())
            own = transcript(folder, *runner, program, library)
            if own != real:
                raise CheckError(
                    "\n".join(difflib.unified_diff(real, own, "ONNX Runtime", "Oarlock", lineterm="", n=1))
                )
            return f"{len(own)} lines are the same"

        def check_own() -> None:
            transcript(folder, *runner, program, library, "own")

        return tally("C calls", [("both libraries", compare), ("Oarlock's own promises", check_own)])


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), sys.argv[2:]))
