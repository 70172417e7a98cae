"""Small models, and ways to run Python in another process."""

import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
from onnx import helper, parser

EXAMPLE = Path(__file__).parents[2] / "examples/digits"
DIGITS = EXAMPLE / "digits.onnx"


def model(graph, **fields):
    """The bytes of a model, from its graph in ONNX's text syntax."""
    proto = parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {graph}')
    helper.set_model_props(proto, fields.pop("properties", {}))
    for name, value in fields.items():
        setattr(proto, name, value)
    return proto.SerializeToString()


def floats(*values):
    return np.array(values, np.float32)


def digits():
    return {"images": np.load(EXAMPLE / "images.npy")}


def same(got, wanted):
    np.testing.assert_array_equal(got, wanted, strict=True)


def python(program, *arguments, **options):
    """Runs a program that can import this module. A hang is a failure."""
    text = f"import sys; sys.path.append({str(Path(__file__).parent)!r})\n{textwrap.dedent(program)}"
    command = [sys.executable, "-c", text, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


class Foreign:
    """Another library's tensor, which offers DLPack and nothing else."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


ARITHMETIC = model(
    "both (float[rows, 2] x, float[2] y) => (float[rows, 2] sum, float[rows, 2] product)"
    "{ sum = Add(x, y) product = Mul(x, y) }"
)
LOOK_UP = model("look_up (float[n] table, int64[m] at) => (float[m] found) { [lookup] found = Gather(table, at) }")
TOTAL = model("total (float[1] x, float[1] total) => (float[1] sum) { sum = Add(x, total) }")
NOISE = model("noise (float[n] x) => (float[n] y) { y = RandomNormalLike(x) }")
COUNT = model("""count (int64 trips, float[1] x) => (float[1] y) {
    y = Loop(trips, "", x) <body = step (int64 trip, bool going, float[1] total) => (bool more, float[1] next) {
        more = Identity(going)
        next = Add(total, x)
    }>
}""")
ENDLESS = {"trips": np.array(2**62), "x": floats(1)}
THRICE = {"trips": np.array(3), "x": floats(1)}
