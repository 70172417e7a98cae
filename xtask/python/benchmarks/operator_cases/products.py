"""Matrix products, elimination and recurrent layers."""

from collections.abc import Iterator

import numpy as np

from benchmarks.operator_cases.case import FLOATS, MICROSOFT, Case, f32, f64, filled, i16, i32, i64, node, signed

LEFT = (256, 512)
RIGHT = (512, 512)


def products() -> Iterator[Case]:
    yield from node("MatMul", [LEFT, RIGHT], types=(*FLOATS, i32, i64))
    yield from node("MatMul-weights", [LEFT], [RIGHT], types=FLOATS)
    yield from node("MatMul-one-row", [(1, 1024), (1024, 4096)], types=(f32, f64))
    yield from node("MatMul-one-column", [(4096, 1024), (1024,)], types=(f32, f64))
    yield from node("MatMul-many-small", [(50000, 4, 4), (50000, 4, 4)], types=(f32, f64))
    yield from node("MatMul-points", [(200000, 3), (3, 3)], types=(f32, f64))
    yield from node("Gemm", [LEFT], [RIGHT, (512,)], types=(f32, f64), transB=1)
    yield from node("Gemm-one-row", [(1, 384), (20000, 384)], types=(f32, f64), transB=1)
    yield from node("Einsum", [(12, 256, 64), (12, 256, 64)], types=(f32, f64), equation="hqd,hkd->hqk")
    yield from node("Einsum-dots", [(4096, 256), (4096, 256)], equation="nd,nd->n")
    for name in ("FusedMatMul", "TransposeMatMul"):
        yield from node(MICROSOFT + name, [LEFT, RIGHT], alpha=0.5, transB=1)
    yield from node(MICROSOFT + "FusedGemm", [LEFT], [RIGHT, (512,)], activation="Relu")
    yield from node(MICROSOFT + "MatMulInteger16", [LEFT, RIGHT], types=(i16,))
    yield from node(MICROSOFT + "CDist", [(1000, 64), (500, 64)], types=(f32, f64), metric="euclidean")


def elimination() -> Iterator[Case]:
    for name in ("Det", MICROSOFT + "Inverse"):
        yield from node(name, [lambda dtype: filled(dtype, (128, 128)) / 100 + np.eye(128, dtype=dtype)])
        yield from node(f"{name}-many-small", [lambda dtype: filled(dtype, (10000, 3, 3)) + 2 * np.eye(3, dtype=dtype)])


def recurrent() -> Iterator[Case]:
    for name, gates in {"RNN": 1, "GRU": 3, "LSTM": 4}.items():
        weights = [signed(1, gates * 128, 128, scale=0.1)] * 2
        yield from node(name, [(1000, 1, 128)], weights, hidden_size=128)
        yield from node(f"{name}-batch", [(64, 16, 128)], weights, hidden_size=128)


def cases() -> list[Case]:
    return [*products(), *elimination(), *recurrent()]
