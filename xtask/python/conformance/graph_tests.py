"""Compares small graphs that ONNX's own tests lack with ONNX Runtime, optimised and not, and bit for bit.

Each runs with its sizes declared, so that a sequence's tensors are known at load, and without. Where ONNX Runtime
gives an error, so must Oarlock. What it does not have is compared with ONNX's reference evaluator.
"""

import itertools
import json
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper
from onnx.reference import ReferenceEvaluator

from conformance.models import reference
from shared.common import BOTH_WAYS, CheckError, Tensors, run, tally

Case = tuple[str, dict[str, Any]]
NEWEST_OPSET = 29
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


def joins() -> Iterator[Case]:
    join = "s = SequenceConstruct (x) t = SequenceInsert (s, other, place) y = ConcatFromSequence <axis = 1> (t)"
    for other, place in itertools.product((floats(0, 0), floats(3, 0), floats(3, 1)), (0, 1)):
        yield join, {"x": floats(2, 3), "other": other, "place": place}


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
    queued = """
        rows = SplitToSequence (x, split)
        s = Loop (n, "", rows) <body = body (int64 i, bool go, seq(float[]) queue) => (bool more, seq(float[]) next) {
            more = Identity (go)
            front = SequenceAt (queue, zero)
            rest = SequenceErase (queue, zero)
            twice = Concat <axis = 0> (front, front)
            next = If (go) <
                then_branch = first () => (seq(float[]) longer) { longer = SequenceInsert (rest, twice, place) },
                else_branch = second () => (seq(float[]) same) { same = Identity (rest) }>
        }>
        y = ConcatFromSequence <axis = 0> (s)"""
    for n, place in itertools.product((0, 90), (-1, 40)):
        yield queued, {"x": floats(100, 2), "split": [1, 0, 2, 1] * 25, "n": n, "zero": 0, "place": place}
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


def words(*shape: int) -> Any:
    return random.choice(["", "a", "oar", "Oar", "écluse", "a, b,,c ", " two  words", "ΛΈΜΒΟΣ", "12"], shape)


def moved_strings() -> Iterator[Case]:
    x, other, places = words(2, 3), words(2, 3), [[1, 0, -1], [0, 1, 0]]
    for operator in ("Transpose", "Flatten <axis = -1>", "Squeeze", "Shape <start = -1>", "Size", "Unique"):
        yield f"y = {operator} (x)", {"x": x}
    yield "z, y = Unique <axis = -1, sorted = 0> (x)", {"x": x[:, [0, 1, 0]]}
    yield "z, y = Split <axis = -1, num_outputs = 2> (x)", {"x": x}
    for operator, second in {"Reshape": [0, 1, -1], "Unsqueeze": [-1], "Expand": [2, 1, 1], "Tile": [1, 2]}.items():
        yield f"y = {operator} (x, n)", {"x": x, "n": second}
    for axis in (0, -1):
        yield f"y = Concat <axis = {axis}> (x, other, x)", {"x": x, "other": other}
        yield f"y = Compress <axis = {axis}> (x, n)", {"x": x, "n": [False, True]}
        yield f"y = ScatterElements <axis = {axis}> (x, n, other)", {"x": x, "n": [[1, 0]], "other": words(1, 2)}
        yield f"s = SplitToSequence <axis = {axis}> (x) y = SequenceAt (s, at)", {"x": x, "at": 1}
        yield f"y = GatherElements <axis = {axis}> (x, n)", {"x": x, "n": places}
        body = "b (string[] a, string[] b) => (string[] c, string[] d) { c = StringConcat (a, b) d = Identity (b) }"
        scan = f"Scan <body = {body}, num_scan_inputs = 1, scan_input_axes = [{axis}], scan_output_axes = [-1]>"
        yield from ((f"{outputs} = {scan} (a, x)", {"a": words(3), "x": words(3, 3)}) for outputs in ("y, z", "z, y"))
    body = "b (string[] a) => (string[] b) { b = StringConcat (a, a) }"
    backwards = "num_scan_inputs = 1, scan_input_directions = [1], scan_output_directions = [1]"
    yield f"y = Scan <body = {body}, {backwards}> (x)", {"x": x}
    mapped = f"s = SplitToSequence <axis = 1> (x) t = SequenceMap <body = {body}> (s)"
    yield f"{mapped} y = ConcatFromSequence <axis = 0> (t)", {"x": x}
    # Along any other axis, ONNX Runtime copies only the first string of each row.
    yield "y = Gather <axis = -1> (x, n)", {"x": x, "n": places}
    yield "y = GatherND (x, n)", {"x": x, "n": [[1, 2]]}
    yield "y = Slice (x, a, b, c, c)", {"x": x, "a": [2], "b": [0], "c": [-1]}
    yield "c = Equal (x, other) y = Where (c, z, x)", {"x": x, "other": x[0], "z": words()}


def text() -> Iterator[Case]:
    for a, b in (((4, 1), (5,)), ((), (3,)), ((0, 2), (1, 2))):
        yield "y = StringConcat (a, b)", {"a": words(*a), "b": words(*b)}
    sentences = [["a, b,,c ", " two  words here", ","], ["é, é", "x", ", "]]
    for outputs, delimiter, most in itertools.product(("y, z", "z, y"), ("", ",", ", "), (0, 1, 9)):
        yield f'{outputs} = StringSplit <delimiter = "{delimiter}", maxsplit = {most}> (x)', {"x": sentences}
    for pattern in (
        r"\\w*",
        "(?i)oar|.",
        r"\\p{Greek}+|\\d\\d",
        r"[^\\s]{3,6}",
        r".*\\bb\\b.*",
        "[[:alpha:], -]+",
        "(",
    ):
        yield f'y = RegexFullMatch <pattern = "{pattern}"> (x)', {"x": words(40)}
    for action, sensitive in itertools.product(("NONE", "LOWER", "UPPER"), (0, 1)):
        options = f'case_change_action = "{action}", is_case_sensitive = {sensitive}, locale = "C.UTF-8"'
        yield f'y = StringNormalizer <{options}, stopwords = ["Oar", "Écluse"]> (x)', {"x": words(30)}
    numbers = np.concatenate([floats(60) * 10.0 ** random.integers(-9, 12, 60), [0, -0.0, 1e8, np.inf, np.nan]])
    for x in (numbers, numbers.astype(np.float32), np.array([-128, 7], np.int8), np.array([2**64 - 1]), [True]):
        yield "y = Cast <to = 8> (x)", {"x": x}
    for to in (1, 7, 10, 11):
        yield f"y = Cast <to = {to}> (x)", {"x": ["12", "-7", " 3.75", "100.5"]}


def others() -> Iterator[Case]:
    pools = {"pool_int64s": np.arange(3), "pool_strings": np.array(["oar", "é", "a b"])}
    for mode, shape, pool in itertools.product(("TF", "IDF", "TFIDF"), ((9,), (2, 9), (2, 1)), pools):
        grams = json.dumps(pools[pool][[0, 2, 1, 1, 0, 2, 1, 0, 1]].tolist(), ensure_ascii=False)
        counted = f"""y = TfIdfVectorizer <mode = "{mode}", min_gram_length = 1, max_gram_length = 3,
            ngram_counts = [0, 2, 6], {pool} = {grams}, ngram_indexes = [0, 3, 2, 1, 4],
            max_skip_count = 2, weights = [0.5, 2.0, 3.0, 2.0, 4.0]> (x)"""
        yield counted, {"x": random.choice(pools[pool], shape)}
    boxes = np.concatenate([random.integers(0, 2, (30, 1)), random.integers(-8, 24, (30, 4))], axis=1)
    for scale in (1.0, 0.5, 0.3):
        pooled = f"y = MaxRoiPool <pooled_shape = [3, 2], spatial_scale = {scale}> (x, boxes)"
        yield pooled, {"x": floats(2, 3, 9, 11), "boxes": boxes.astype(np.float32)}


def blocks() -> Iterator[Case]:
    """Random bytes in each format, with the elements and the bytes of its blocks."""
    sizes = {
        32: {"q4_0": 18, "q4_1": 20, "q5_0": 22, "q5_1": 24, "q8_0": 34, "q8_1": 36, "iq4_nl": 18, "mxfp4": 17},
        64: {"nvfp4": 36, "q2_0": 18},
        128: {"q1_0": 18},
        256: {"q2_k": 84, "q3_k": 110, "q4_k": 144, "q5_k": 176, "q6_k": 210, "q8_k": 292, "iq4_xs": 136}
        | {"tq1_0": 54, "tq2_0": 66},
    }
    for elements, formats in sizes.items():
        for name, size in formats.items():
            decoded = f'y = DequantizePacked <format = "gguf:{name}", shape = [200, {2 * elements}]> (x)'
            yield decoded, {"x": random.integers(0, 256, 400 * size, np.uint8)}


def save(path: Path, nodes: str, inputs: Tensors, opset: int, with_sizes: bool) -> None:
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> case () => (y) {{ {nodes} }}')
    for name, x in inputs.items():
        shape = [size if with_sizes else None for size in x.shape]
        model.graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shape))
    onnx.save(model, path)


def expected(path: Path, inputs: Tensors, opset: int) -> Any:
    """`None` stands for an error."""
    if opset == NEWEST_OPSET:
        with np.errstate(all="ignore"):
            return next(iter(ReferenceEvaluator(str(path)).run(None, inputs)))
    errors = onnxruntime.capi.onnxruntime_pybind11_state
    try:
        y = reference(path, {name: x.astype(object) if x.dtype.kind == "U" else x for name, x in inputs.items()})["y"]
    except (errors.Fail, errors.InvalidArgument, errors.RuntimeException):
        return None
    return y.astype(str) if y.dtype == object else y


def compare(path: Path, inputs: Tensors, wanted: Any, flags: list[str]) -> None:
    try:
        got = run(path, inputs, *flags)["y"]
    except CheckError as failure:
        if wanted is None and str(failure).startswith("exit 1:"):
            return
        raise
    if wanted is None:
        raise CheckError("it gave a result where ONNX Runtime gives an error")
    if got.dtype != wanted.dtype or not np.array_equal(got, wanted, equal_nan=got.dtype.kind == "f"):
        raise CheckError(f"it gave {got!r}, not {wanted!r}")


def check(nodes: str, given: dict[str, Any], opset: int) -> None:
    inputs = {name: np.asarray(value) for name, value in given.items()}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "case.onnx")
        save(path, nodes, inputs, opset, with_sizes=False)
        wanted = expected(path, inputs, opset)
        for with_sizes, flags in itertools.product((False, True), BOTH_WAYS):
            save(path, nodes, inputs, opset, with_sizes)
            compare(path, inputs, wanted, flags)


def cases() -> Iterator[tuple[str, str, dict[str, Any], int]]:
    """Each case's name, nodes, inputs and opset."""
    families = {20: (splits, edits, joins, regions, moved_strings, text, others), NEWEST_OPSET: (blocks,)}
    for opset, own in families.items():
        for family in own:
            for number, (nodes, inputs) in enumerate(family()):
                yield f"{family.__name__} {number}, {' '.join(nodes.split())}", nodes, inputs, opset


def main() -> int:
    onnxruntime.set_default_logger_severity(4)
    checks = ((name, partial(check, nodes, inputs, opset)) for name, nodes, inputs, opset in cases())
    return tally("graphs", checks)


if __name__ == "__main__":
    sys.exit(main())
