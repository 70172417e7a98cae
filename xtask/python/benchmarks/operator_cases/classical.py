"""The operators of `ai.onnx.ml`, on a table of ten thousand rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import numpy_helper

from benchmarks.operator_cases.case import ML, Case, f32, filled, indices, longs, node

ROWS = 10000
FEATURES = 32
TABLE = (ROWS, FEATURES)
TREES = 100
LEAVES = 64


def numbers(count: int) -> list[float]:
    return list((filled(f32, (count,)) - 0.5).tolist())


def listed_trees(prefix: str) -> dict[str, Any]:
    """Full trees, in which node `n` has the children `2n + 1` and `2n + 2`."""
    ids = np.tile(np.arange(2 * LEAVES - 1), TREES)
    trees = np.arange(TREES).repeat(2 * LEAVES - 1)
    is_leaf = ids >= LEAVES - 1
    lists = {
        "nodes_treeids": trees,
        "nodes_nodeids": ids,
        "nodes_modes": np.where(is_leaf, "LEAF", "BRANCH_LEQ"),
        "nodes_featureids": np.random.default_rng(0).integers(0, FEATURES, len(ids)),
        "nodes_values": filled(f32, (len(ids),)),
        "nodes_truenodeids": np.where(is_leaf, 0, 2 * ids + 1),
        "nodes_falsenodeids": np.where(is_leaf, 0, 2 * ids + 2),
        f"{prefix}_treeids": trees[is_leaf],
        f"{prefix}_nodeids": ids[is_leaf],
        f"{prefix}_ids": trees[is_leaf] % 4,
        f"{prefix}_weights": filled(f32, (TREES * LEAVES,)),
    }
    return {name: values.tolist() for name, values in lists.items()}


def linked_trees() -> dict[str, Any]:
    """Trees of the same shape, in the form that numbers branches and leaves apart."""
    branches = LEAVES - 1
    ids = np.tile(np.arange(branches), TREES)
    trees = np.arange(TREES).repeat(branches)
    attributes: dict[str, Any] = {
        "tree_roots": list(range(0, len(ids), branches)),
        "nodes_modes": numpy_helper.from_array(np.zeros(len(ids), np.uint8)),
        "nodes_featureids": np.random.default_rng(0).integers(0, FEATURES, len(ids)).tolist(),
        "nodes_splits": numpy_helper.from_array(filled(f32, (len(ids),))),
        "leaf_targetids": [0] * (TREES * LEAVES),
        "leaf_weights": numpy_helper.from_array(filled(f32, (TREES * LEAVES,))),
    }
    for side, child in {"true": 2 * ids + 1, "false": 2 * ids + 2}.items():
        is_leaf = child >= branches
        attributes[f"nodes_{side}leafs"] = is_leaf.astype(int).tolist()
        position = np.where(is_leaf, trees * LEAVES + child - branches, trees * branches + child)
        attributes[f"nodes_{side}nodeids"] = position.tolist()
    return attributes


def models() -> Iterator[Case]:
    labels = [0, 1, 2, 3]
    yield from node(ML + "TreeEnsembleRegressor", [TABLE], n_targets=4, **listed_trees("target"))
    yield from node(
        ML + "TreeEnsembleClassifier", [TABLE], outputs=2, classlabels_int64s=labels, **listed_trees("class")
    )
    yield from node(ML + "TreeEnsemble", [TABLE], ml_opset=5, n_targets=1, **linked_trees())
    linear: dict[str, Any] = {"coefficients": numbers(4 * FEATURES), "intercepts": numbers(4)}
    yield from node(ML + "LinearRegressor", [TABLE], targets=4, **linear)
    yield from node(
        ML + "LinearClassifier", [TABLE], outputs=2, classlabels_ints=labels, post_transform="SOFTMAX", **linear
    )
    vectors: dict[str, Any] = {
        "kernel_type": "RBF",
        "kernel_params": [0.03, 0.0, 3.0],
        "support_vectors": numbers(200 * FEATURES),
    }
    yield from node(ML + "SVMRegressor", [TABLE], n_supports=200, coefficients=numbers(200), rho=[0.1], **vectors)
    pairs: dict[str, Any] = {"vectors_per_class": [50] * 4, "coefficients": numbers(600), "rho": numbers(6)}
    yield from node(ML + "SVMClassifier", [TABLE], outputs=2, classlabels_ints=labels, **pairs, **vectors)


def features() -> Iterator[Case]:
    yield from node(ML + "ArrayFeatureExtractor", [TABLE], [longs(*range(0, FEATURES, 3))])
    yield from node(ML + "Binarizer", [TABLE], threshold=0.5)
    yield from node(ML + "FeatureVectorizer", [TABLE, TABLE], inputdimensions=[FEATURES] * 2)
    yield from node(ML + "Imputer", [TABLE], imputed_value_floats=numbers(FEATURES), replaced_value_float=float("nan"))
    yield from node(ML + "Normalizer", [TABLE], norm="L2")
    yield from node(ML + "Scaler", [TABLE], offset=numbers(FEATURES), scale=numbers(FEATURES))
    keys = list(range(0, 300, 3))
    names = [f"category {key}" for key in keys]
    yield from node(ML + "OneHotEncoder", [indices(300, ROWS)], cats_int64s=keys)
    yield from node(ML + "LabelEncoder", [indices(300, *TABLE)], keys_int64s=keys, values_floats=numbers(len(keys)))
    yield from node(ML + "CategoryMapper", [lambda _: np.resize(names, ROWS)], cats_int64s=keys, cats_strings=names)


def cases() -> list[Case]:
    return [*models(), *features()]
