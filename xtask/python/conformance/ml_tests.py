"""Compares each operator of `ai.onnx.ml`, and each of its attributes, with ONNX Runtime.

Arguments name the operators to check. Without any, all are.
"""

import itertools
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from conformance.one_node import Case, Weight, check_all, compare, floats, longs
from shared.common import BOTH_WAYS, Check, CheckError, oarlock, run, tally

DOMAIN = "ai.onnx.ml"
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
AGGREGATES = ["AVERAGE", "SUM", "MIN", "MAX"]
MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
NUMBER_TYPES = [np.float32, np.float64, np.int32, np.int64]
# Thresholds and features are drawn from so few numbers that they often tie.
LEVELS = [-np.inf, -1.0, -0.0, 0.0, 1.0, 2.0, 3.0, np.inf]
FEATURES = 4
NAMES = ["fir", "ash", "birch", "elm"]
random = np.random.default_rng(0)


def case(operator: str, *inputs: Any, version: int = 3, **attributes: Any) -> Case:
    outputs = "label,y" if operator.endswith("Classifier") else "y"
    return Case(operator, list(inputs), attributes, outputs, domain=DOMAIN, domain_opset=version)


def samples(dtype: Any = np.float32) -> Any:
    """Rows with missing values, ties, and the neighbours of thresholds. Their number is no multiple of 8."""
    if np.issubdtype(dtype, np.integer):
        return random.integers(-2, 5, (99, FEATURES)).astype(dtype)
    levels = np.array(LEVELS, dtype)
    near = [np.nextafter(levels, dtype(side)) for side in (-np.inf, np.inf)]
    return random.choice(np.concatenate([levels, levels, *near, np.full(6, np.nan, dtype)]), (203, FEATURES))


def listed_trees(prefix: str, targets: list[int], low: float, high: float, each: int = 0) -> dict[str, Any]:
    """Five trees. A leaf has weights from `low` to `high` for `each` of the targets, or for all."""
    nodes: list[tuple[Any, ...]] = []
    votes: list[tuple[Any, ...]] = []

    def grow(tree: int, number: int) -> None:
        if number >= 16 or (number > 3 and random.random() < 0.3) or tree == 6:
            nodes.append((tree, number, "LEAF", 0, 0.0, 0, 0, 0))
            chosen = random.permutation(targets)[: each or None]
            votes.extend((tree, number, int(target), random.uniform(low, high)) for target in chosen)
            return
        test = (str(random.choice(MODES)), int(random.integers(FEATURES)), float(random.choice([*LEVELS, np.nan])))
        nodes.append((tree, number, *test, 2 * number, 2 * number + 1, int(random.integers(2))))
        grow(tree, 2 * number + 1)
        grow(tree, 2 * number)

    for tree in (0, 2, 3, 5, 6):
        grow(tree, 1)
    columns = "treeids nodeids modes featureids values truenodeids falsenodeids missing_value_tracks_true"
    names = [f"nodes_{name}" for name in columns.split()]
    names += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    lists = [*zip(*nodes, strict=True), *zip(*votes, strict=True)]
    return dict(zip(names, map(list, lists), strict=True)) | {"nodes_hitrates": [1.0] * len(nodes)}


def as_tensors(attributes: dict[str, Any], dtype: Any) -> dict[str, Any]:
    moved = {}
    for name, value in attributes.items():
        if name.endswith(("_values", "_weights", "_hitrates")):
            moved[f"{name}_as_tensor"] = numpy_helper.from_array(np.array(value, dtype))
        else:
            moved[name] = value
    return moved


def tree_regressors() -> Iterator[Case]:
    regressor = partial(case, "TreeEnsembleRegressor")
    for aggregate, targets in itertools.product(AGGREGATES, (1, 4)):
        trees = listed_trees("target", list(range(targets)), -1, 1, each=2)
        # ONNX Runtime drops the base value of a target that gets no weight.
        bases = [0.5] if targets == 1 else None
        yield regressor(samples(), n_targets=targets, aggregate_function=aggregate, base_values=bases, **trees)
    for transform, targets in itertools.product(TRANSFORMS, (1, 3)):
        trees = listed_trees("target", list(range(targets)), 0.01, 0.06, each=1)
        yield regressor(samples(), version=1, n_targets=targets, post_transform=transform, **trees)
    trees = listed_trees("target", [0, 1], -1, 1) | {"n_targets": 2, "base_values": [0.5, 2.0]}
    yield regressor(samples()[:1], **trees)
    yield regressor(samples(np.float64), **trees)
    yield from (regressor(samples(dtype), **as_tensors(trees, dtype)) for dtype in (np.float32, np.float64))
    # LightGBM's converter spells a set of categories as a chain of tests that share a child.
    yield regressor(
        samples(),
        n_targets=1,
        nodes_treeids=[0] * 6,
        nodes_nodeids=[0, 1, 2, 3, 4, 5],
        nodes_modes=["BRANCH_EQ", "BRANCH_LEQ", "BRANCH_EQ", "LEAF", "LEAF", "LEAF"],
        nodes_featureids=[1, 2, 1, 0, 0, 0],
        nodes_values=[1.0, 0.0, 3.0, 0.0, 0.0, 0.0],
        nodes_truenodeids=[1, 3, 1, 0, 0, 0],
        nodes_falsenodeids=[2, 4, 5, 0, 0, 0],
        target_treeids=[0, 0, 0],
        target_nodeids=[3, 4, 5],
        target_ids=[0, 0, 0],
        target_weights=[1.0, 2.0, 4.0],
    )


def tree_classifiers() -> Iterator[Case]:
    classifier = partial(case, "TreeEnsembleClassifier")
    for transform in TRANSFORMS:
        trees = listed_trees("class", [0, 1, 2, 3], 0.01, 0.06, each=2)
        yield classifier(samples(), classlabels_strings=NAMES, post_transform=transform, **trees)
    # A class that no leaf votes for cannot win, unless it has a base value.
    trees = listed_trees("class", [0, 1, 2, 3], -1, -0.1, each=1) | {"classlabels_int64s": [7, -2, 5, 9]}
    yield from (classifier(samples(dtype), **trees) for dtype in NUMBER_TYPES)
    yield classifier(samples(np.float64), **as_tensors(trees | {"base_values": [0.0, 0.2, 0.1, -0.3]}, np.float64))
    tied = trees | {"class_weights": [1.0] * len(trees["class_ids"])}
    yield classifier(samples(), version=1, **tied)
    # Two classes, of which the leaves name one.
    forms = [(0, None), (0, [0.1]), (0, [0.1, 0.3]), (1, None), (1, [0.1])]
    for (voted, bases), low, transform in itertools.product(forms, (0, -0.2), TRANSFORMS[:3]):
        trees = listed_trees("class", [voted], low, 0.2)
        labels = {"classlabels_int64s": [5, 9]} if low else {"classlabels_strings": NAMES[:2]}
        yield classifier(samples(), base_values=bases, post_transform=transform, **labels, **trees)
    halves = listed_trees("class", [0], 0, 1)
    halves["class_weights"] = random.choice([0, 0.125, 0.25], len(halves["class_ids"])).tolist()
    yield classifier(samples(), classlabels_int64s=[0, 1], **halves)


def tree_ensembles() -> Iterator[Case]:
    branches = 21
    forms = [(aggregate, 0, np.float32) for aggregate in range(4)] + [(1, 0, np.float64)]
    # ONNX Runtime swaps the transforms 1 and 2.
    for aggregate, transform, dtype in forms + [(1, transform, np.float32) for transform in (3, 4)]:
        # Three full trees of seven branches.
        firsts = [
            (7 * tree + 2 * at + 1, 0) if at < 3 else (8 * tree + 2 * at - 6, 1) for tree in range(3) for at in range(7)
        ]
        modes = random.permutation(np.arange(branches, dtype=np.uint8) % 7)
        sets = [[*random.permutation([-1, 0, 1, 2, 3])[:size], np.nan] for size in (1, 3, 4)]
        yield case(
            "TreeEnsemble",
            # ONNX Runtime may drop a feature's fraction to look it up in a set.
            random.choice([-2, -1, 0, 1, 2, 3, 4, np.nan], (203, FEATURES)).astype(dtype),
            version=5,
            n_targets=3,
            aggregate_function=aggregate,
            post_transform=transform,
            tree_roots=[0, 7, 14],
            nodes_modes=numpy_helper.from_array(modes),
            nodes_featureids=random.integers(FEATURES, size=branches).tolist(),
            nodes_splits=numpy_helper.from_array(random.choice(LEVELS, branches).astype(dtype)),
            nodes_hitrates=numpy_helper.from_array(np.ones(branches, dtype)) if dtype is np.float32 else None,
            nodes_missing_value_tracks_true=random.integers(2, size=branches).tolist(),
            nodes_truenodeids=[child for child, _ in firsts],
            nodes_falsenodeids=[child + 1 for child, _ in firsts],
            nodes_trueleafs=[is_leaf for _, is_leaf in firsts],
            nodes_falseleafs=[is_leaf for _, is_leaf in firsts],
            membership_values=numpy_helper.from_array(np.concatenate(sets).astype(dtype)),
            leaf_targetids=random.integers(3, size=24).tolist(),
            leaf_weights=numpy_helper.from_array(random.uniform(0.02, 0.12, 24).astype(dtype)),
        )


def linear_models() -> Iterator[Case]:
    x = floats(9, FEATURES)
    for transform, count in itertools.product(TRANSFORMS, (1, 3)):
        model: dict[str, Any] = {"coefficients": (floats(count * FEATURES) / 40).tolist(), "post_transform": transform}
        yield case("LinearRegressor", x, targets=count, intercepts=[0.25] * count, **model)
        if count > 1:
            yield case("LinearClassifier", x, classlabels_strings=NAMES[:3], intercepts=[0.25] * 3, **model)
        elif transform != "PROBIT":
            yield case("LinearClassifier", x, classlabels_ints=[5, 9], intercepts=[0.01], **model)
    yield case("LinearRegressor", x, coefficients=floats(FEATURES).tolist())
    model = {"coefficients": floats(2 * FEATURES).tolist(), "intercepts": [0.5, -0.5], "classlabels_ints": [4, 2]}
    yield from (case("LinearClassifier", (3 * x).astype(dtype), multi_class=1, **model) for dtype in NUMBER_TYPES)
    yield case("LinearClassifier", x[0], **model)


def machines() -> Iterator[Case]:
    x = floats(19, FEATURES)
    vectors = floats(9, FEATURES)
    kernels: list[dict[str, Any]] = [
        {"kernel_type": name, "kernel_params": [0.3, 0.5, 3.0]} for name in ("LINEAR", "POLY", "RBF", "SIGMOID")
    ]
    regressor = {"n_supports": 9, "coefficients": floats(9).tolist(), "rho": [0.2]}
    for kernel in kernels:
        yield case("SVMRegressor", x, support_vectors=vectors.ravel().tolist(), **kernel, **regressor)
    # Features that were not scaled, with samples near the support vectors.
    for far in (vectors + 1000, vectors * 1000):
        yield case("SVMRegressor", far + x[:9], support_vectors=far.ravel().tolist(), **kernels[2], **regressor)
    plain = {"coefficients": floats(FEATURES).tolist(), "rho": [0.2], **kernels[0]}
    yield case("SVMRegressor", x, one_class=1, **plain)
    yield case("SVMRegressor", x[0], post_transform="LOGISTIC", **plain)

    def classifier(counts: list[int], calibrated: bool, given: Any = x, **more: Any) -> Case:
        pairs = len(counts) * (len(counts) - 1) // 2
        if calibrated:
            more |= {"prob_a": (-1 - random.random(pairs)).tolist(), "prob_b": (floats(pairs) / 4).tolist()}
        more |= {"classlabels_strings": NAMES[: len(counts)]} if calibrated else {"classlabels_ints": counts}
        more |= {"coefficients": floats(9 * (len(counts) - 1)).tolist(), "rho": (floats(pairs) / 4).tolist()}
        return case("SVMClassifier", given, vectors_per_class=counts, support_vectors=vectors.ravel().tolist(), **more)

    yield from (classifier([2, 3, 4], False, **kernel) for kernel in kernels)
    yield from (classifier([5, 0, 4], False, (2 * x).astype(dtype), **kernels[2]) for dtype in NUMBER_TYPES)
    for counts, calibrated, transform in itertools.product(([4, 5], [1, 2, 3, 3]), (False, True), TRANSFORMS[:3]):
        yield classifier(counts, calibrated, post_transform=transform, **kernels[2])
    weights = floats(3 * FEATURES).tolist()
    yield case("SVMClassifier", x, classlabels_ints=[3, 1, 2], coefficients=weights, rho=[0.2], **kernels[0])


def features() -> Iterator[Case]:
    x = np.array([[1, -3, 0], [0, 0, 0], [-1, -2, -5], [2, 7, 4]])
    for dtype in NUMBER_TYPES:
        yield case("Scaler", x.astype(dtype), offset=[0.5, 1.0, -2.0], scale=[2.0, 0.1, 1.0])
        yield from (case("Normalizer", x.astype(dtype), norm=norm) for norm in ("MAX", "L1", "L2"))
        yield case("ArrayFeatureExtractor", x.astype(dtype), Weight(longs(2, 0, 2)))
        yield case("FeatureVectorizer", *[x.astype(dtype)] * 3, inputdimensions=[3, 2, 5])
    x = x.astype(np.float32)
    yield case("Scaler", x[0], offset=[0.5], scale=[2.0])
    yield case("Normalizer", x[0], norm="L2")
    yield case("Binarizer", x)
    yield case("Binarizer", x, threshold=1.0)
    yield case("Imputer", x, imputed_value_floats=[8.0, 9.0, 10.0], replaced_value_float=0.0)
    yield case("Imputer", np.where(x < 0, np.nan, x), imputed_value_floats=[8.0], replaced_value_float=np.nan)
    yield case("Imputer", x.astype(np.int64), imputed_value_int64s=[8, 9, 10], replaced_value_int64=-1)
    yield case("ArrayFeatureExtractor", floats(2, 3, 4), longs(3, 1).reshape(2, 1))
    yield case("ArrayFeatureExtractor", np.array(NAMES), longs(3, 1, 1))
    yield case("FeatureVectorizer", floats(3), floats(1, 2, 2), inputdimensions=[3, 4])


def categories() -> Iterator[Case]:
    words = np.array([["elm", "oak", ""], ["ash", "fir", "birches"]])
    numbers = np.array([[4, 0, -1], [9, 2, 7]])
    fractions = np.array([0.5, np.nan, -0.0, 0.0, 3, np.inf], np.float32)
    names = [*NAMES, "ash"]
    yield case("OneHotEncoder", words, cats_strings=names)
    yield case("OneHotEncoder", words[1, :2], cats_strings=NAMES, zeros=0)
    for given in (numbers, (numbers + 0.5).astype(np.float32), numbers.astype(np.float64)):
        yield case("OneHotEncoder", given, cats_int64s=[7, 0, 4, -1], zeros=1)
    for given, defaults in itertools.product((words, numbers), ({}, {"default_int64": 42, "default_string": "none"})):
        yield case("CategoryMapper", given, cats_strings=names, cats_int64s=[9, 4, 2, 4, 7], **defaults)
        yield case("LabelEncoder", given, version=1, classes_strings=names, **defaults)
    keys = {"strings": (words, names), "int64s": (numbers, [9, 4, 2, 4, 7])}
    keys |= {"floats": (fractions, [0.5, np.nan, 0.0, np.inf, 0.5])}
    values = {"strings": list("abcde"), "int64s": [10, 20, 30, 40, 50], "floats": [0.1, 0.2, 0.3, 0.4, 0.5]}
    defaults = {"default_string": "none", "default_int64": 42, "default_float": 2.5}
    for key, value, version in itertools.product(keys, values, (2, 4)):
        lists = {f"keys_{key}": keys[key][1], f"values_{value}": values[value]}
        yield case("LabelEncoder", keys[key][0], version=version, **lists, **(defaults if version == 2 else {}))
    doubles = numpy_helper.from_array(np.array([0.5, np.nan, 3]))
    default = numpy_helper.from_array(np.array([-7.0]))
    tensors = {"keys_tensor": doubles, "values_tensor": doubles, "default_tensor": default}
    yield case("LabelEncoder", fractions.astype(np.float64), version=4, **tensors)


def encode(value: Any) -> Any:
    """An array, a dictionary or a list of dictionaries, as a file of ONNX's test data."""

    def entries(given: dict[Any, float]) -> onnx.MapProto:
        values = [numpy_helper.from_array(np.array(number, np.float32)) for number in given.values()]
        keys: dict[str, Any] = {"keys": list(given)}
        if isinstance(next(iter(given)), str):
            keys = {"string_keys": [key.encode() for key in given]}
        return onnx.MapProto(values=onnx.SequenceProto(tensor_values=values), **keys)

    if isinstance(value, dict):
        return entries(value).SerializeToString()
    if isinstance(value, list):
        return onnx.SequenceProto(map_values=map(entries, value)).SerializeToString()
    return numpy_helper.from_array(value).SerializeToString()


@dataclass
class MapCase:
    """A node that takes a dictionary, or gives a list of them. The command has those as values and keys."""

    operator: str
    given: Any
    attributes: dict[str, Any]

    def check(self) -> None:
        if isinstance(self.given, dict):
            inputs = {"x": np.array(list(self.given.values()), np.float32), "x.keys": np.array(list(self.given))}
            value, key = (helper.np_dtype_to_tensor_dtype(part.dtype) for part in inputs.values())
            declared = helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, []))
        else:
            inputs = {"x": self.given}
            declared = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
        node = helper.make_node(self.operator, ["x"], ["y"], domain=DOMAIN, **self.attributes)
        result = helper.make_empty_tensor_value_info("y")
        graph = helper.make_graph([node], "case", [helper.make_value_info("x", declared)], [result])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(DOMAIN, 1)], ir_version=8)
        (y,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": self.given})
        wanted = {"y": y}
        if isinstance(y, list):
            keys = np.array(list(y[0]), object if isinstance(next(iter(y[0])), str) else np.int64)
            entry = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [])
            item = helper.make_map_type_proto(helper.np_dtype_to_tensor_dtype(keys.dtype), entry)
            model.graph.output[0].type.CopyFrom(helper.make_sequence_type_proto(item))
            wanted = {"y": np.array([list(row.values()) for row in y], np.float32), "y.keys": keys}
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            onnx.save(model, path)
            for flags in BOTH_WAYS:
                compare(run(path, inputs, *flags), wanted, " ".join(flags))
            data = Path(folder, "test_data_set_0")
            data.mkdir()
            (data / "input_0.pb").write_bytes(encode(self.given))
            (data / "output_0.pb").write_bytes(encode(y))
            if (done := oarlock("check", folder)).returncode != 0:
                raise CheckError(f"`oarlock check` says: {done.stdout}")


def maps() -> Iterator[MapCase]:
    yield MapCase("ZipMap", floats(3, 4), {"classlabels_strings": NAMES})
    yield MapCase("ZipMap", floats(3, 4), {"classlabels_int64s": [4, -2, 4, 9]})
    yield MapCase("ZipMap", floats(2), {"classlabels_int64s": [0, 1]})
    for given in ({"elm": 1.5, "oak": 2.0, "fir": -1.0}, {"oak": 3.0}):
        yield MapCase("DictVectorizer", given, {"string_vocabulary": [*NAMES, "elm"]})
    # ONNX Runtime's Python takes only floats as values.
    numbered = {7: 1.5, 1: -2.25, 3: 4.0}
    yield MapCase("DictVectorizer", numbered, {"int64_vocabulary": [3, 5, 7]})
    for cast_to, form in itertools.product(("TO_FLOAT", "TO_INT64"), ("DENSE", "SPARSE")):
        yield MapCase("CastMap", numbered, {"cast_to": cast_to, "map_form": form, "max_map": 5})


def cases() -> list[Case]:
    trees = [*tree_regressors(), *tree_classifiers(), *tree_ensembles()]
    return [*trees, *linear_models(), *machines(), *features(), *categories()]


def main(operators: list[str]) -> int:
    on_tensors = cases()
    on_maps: list[Check] = [
        (f"{case.operator} {case.attributes}", case.check)
        for case in maps()
        if not operators or case.operator in operators
    ]
    status = tally("ai.onnx.ml on maps", on_maps) if on_maps else 0
    if not on_maps or not operators or any(case.operator in operators for case in on_tensors):
        status |= check_all("ai.onnx.ml on tensors", on_tensors, operators)
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
