"""Compares graphs that use sequences and optional values with ONNX Runtime, optimised and not.

Each runs with its sizes declared, so that sequences are lists, and without, so that they are packed. Where ONNX Runtime
gives an error, so must Oarlock.
"""

import itertools
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from common import CheckError, Tensors, run
from models import largest_error, reference
from onnx import helper

Case = tuple[str, dict[str, Any]]
random = np.random.default_rng(0)


def floats(*shape: int) -> Any:
    return random.standard_normal(shape, dtype=np.float32)


def splits() -> Iterator[Case]:
    x = floats(2, 5, 3)
    for axis, split in itertools.product((0, 1, -1, -2), (2, 9, [1, 0, 2], [4, 1], [3, -1])):
        cut = f"s = SplitToSequence <axis = {axis}> (x, split)"
        yield f"{cut} y = ConcatFromSequence <axis = {axis}> (s)", {"x": x, "split": split}
        yield f"{cut} y = SequenceAt (s, at)", {"x": x, "split": split, "at": -1}
    for axis, keep, (joined, new) in itertools.product(
        (0, 1, -1), (0, 1), ((0, 0), (1, 0), (-1, 0), (0, 1), (-1, 1), (2, 1))
    ):
        cut = f"s = SplitToSequence <axis = {axis}, keepdims = {keep}> (x)"
        yield f"{cut} y = ConcatFromSequence <axis = {joined}, new_axis = {new}> (s)", {"x": x}
    for length in (1, 5, 300):
        yield "s = SplitToSequence <axis = 1> (x) y = SequenceLength (s)", {"x": floats(2, length)}
        for at in (0, 3, -1, length, -length - 1):
            yield "s = SplitToSequence <axis = 1> (x) y = SequenceAt (s, at)", {"x": floats(2, length), "at": at}


def edits() -> Iterator[Case]:
    tensors = {"a": floats(2, 3), "b": floats(), "c": floats(0, 2), "d": floats(1, 2, 2)}
    edits = ("t = SequenceInsert (s, d, place)", "t = SequenceErase (s, place)")
    for edit, place, at in itertools.product(edits, range(-4, 5), (0, 1, -1)):
        rest = f"s = SequenceConstruct (a, b, c) {edit} y = SequenceAt (t, at)"
        yield rest, tensors | {"place": place, "at": at}
        yield f"place = Constant <value = int64 {{{place}}}> () {rest}", tensors | {"at": at}


def regions() -> Iterator[Case]:
    gathered = """
        empty = SequenceEmpty ()
        s = Loop (n, "", empty) <body = body (int64 i, bool go, seq(float[]) so_far) => (bool more, seq(float[]) next) {
            more = Identity (go)
            longer = Add (i, one)
            shape = Concat <axis = 0> (rows, longer)
            item = Expand (x, shape)
            next = SequenceInsert (so_far, item)
        }>"""
    for n, axis, new in itertools.product((0, 1, 4), (0, 1, -1, 2), (0, 1)):
        inputs = {"x": floats(2, 1), "n": n, "one": [1], "rows": [2]}
        yield f"{gathered} y = ConcatFromSequence <axis = {axis}, new_axis = {new}> (s)", inputs
    mapped = """
        s = SplitToSequence (x, split)
        t = SequenceMap (s, s, x) <body = body (float[] a, float[] b, float[] c) => (float[] d) {
            ab = Mul (a, b)
            d = Concat <axis = 0> (ab, c)
        }>
        y = ConcatFromSequence <axis = 0> (t)"""
    yield mapped, {"x": floats(5, 2), "split": 2}
    chosen = """
        s = If (flag) <
            then_branch = first () => (seq(float[]) one) { one = SequenceConstruct (a) },
            else_branch = second () => (seq(float[]) two) { two = SequenceConstruct (a, b) }>
        t = Identity (s)
        y = SequenceAt (t, at)"""
    maybe = """
        o = If (flag) <
            then_branch = first () => (optional(float[]) some) { some = Optional (a) },
            else_branch = second () => (optional(float[]) none) { none = Optional <type: type_proto = float[]> () }>"""
    for flag in (False, True):
        yield chosen, {"flag": flag, "a": floats(3), "b": floats(2, 2), "at": -1}
        yield from ((f"{maybe} y = Optional{use}Element (o)", {"flag": flag, "a": floats(3)}) for use in ("Has", "Get"))


def others() -> Iterator[Case]:
    """Forms of other operators that ONNX's own tests lack."""
    for mode, shape in itertools.product(("TF", "IDF", "TFIDF"), ((9,), (2, 9), (2, 1))):
        counted = f"""y = TfIdfVectorizer <mode = "{mode}", min_gram_length = 1, max_gram_length = 3,
            ngram_counts = [0, 2, 6], pool_int64s = [0, 2, 1, 1, 0, 2, 1, 0, 1], ngram_indexes = [0, 3, 2, 1, 4],
            max_skip_count = 2, weights = [0.5, 2.0, 3.0, 2.0, 4.0]> (x)"""
        yield counted, {"x": random.integers(0, 3, shape)}


def save(path: Path, nodes: str, inputs: Tensors, with_sizes: bool) -> None:
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> case () => (y) {{ {nodes} }}')
    for name, x in inputs.items():
        shape = [size if with_sizes else None for size in x.shape]
        model.graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shape))
    onnx.save(model, path)


def expected(path: Path, inputs: Tensors) -> Tensors | None:
    errors = onnxruntime.capi.onnxruntime_pybind11_state
    try:
        return reference(path, inputs)
    except (errors.Fail, errors.InvalidArgument, errors.RuntimeException):
        return None


def difference(path: Path, inputs: Tensors, wanted: Tensors | None, *flags: str) -> str | None:
    try:
        got = run(path, inputs, *flags)
    except CheckError as failure:
        return None if wanted is None and str(failure).startswith("exit 1:") else str(failure)
    if wanted is None:
        return "it gave a result where ONNX Runtime gives an error"
    try:
        return None if largest_error(got, wanted) == 0 else "the elements differ"
    except CheckError as failure:
        return str(failure)


def main() -> int:
    onnxruntime.set_default_logger_severity(4)
    cases, failed, errors = [*splits(), *edits(), *regions(), *others()], 0, 0
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "case.onnx")
        for nodes, given in cases:
            inputs, faults = {name: np.asarray(value) for name, value in given.items()}, []
            save(path, nodes, inputs, with_sizes=False)
            wanted = expected(path, inputs)
            for with_sizes in (False, True):
                save(path, nodes, inputs, with_sizes)
                faults += [difference(path, inputs, wanted, *flags) for flags in ([], ["--no-optimize"])]
            errors += wanted is None
            if any(faults):
                integers = {name: x.tolist() for name, x in inputs.items() if x.dtype != np.float32}
                print(f"FAILED  {' '.join(nodes.split())} with {integers}: {faults}")
                failed += 1
    print(f"sequences: {len(cases) - failed} passed, {failed} failed; {errors} expect an error")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
