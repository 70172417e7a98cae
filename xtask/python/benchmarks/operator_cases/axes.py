"""Reductions, scans, rankings, normalisations and transforms along axes."""

from collections.abc import Iterator

import numpy as np

from benchmarks.operator_cases.case import (
    BLOCK,
    FLOATS,
    IMAGE,
    MICROSOFT,
    NUMBERS,
    TOKENS,
    Case,
    f16,
    f32,
    f64,
    filled,
    i32,
    i64,
    indices,
    longs,
    node,
)


def near_one(dtype: type) -> object:
    """Factors whose products neither vanish nor overflow."""
    return (filled(f32, BLOCK) / 50 + 0.99).astype(dtype)


def reductions() -> Iterator[Case]:
    yield from node("ReduceMax", [BLOCK], [longs(2)], types=NUMBERS)
    for name in ("ReduceSum", "ReduceMean"):
        yield from node(name, [BLOCK], [longs(2)], types=(*FLOATS, i32))
        yield from node(f"{name}-middle", [BLOCK], [longs(1)], types=(f32, f64, i64))
        yield from node(f"{name}-all", [BLOCK], types=(f32, f64))
        yield from node(f"{name}-short-rows", [(640, 640, 3)], [longs(2)])
    for name in ("ReduceMin", "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare"):
        yield from node(name, [BLOCK], [longs(2)])
    yield from node("ReduceProd", [near_one], [longs(2)], types=(f32, i64))
    yield from node("ReduceMean-all-but-channels", [(8, 64, 64, 64)], [longs(0, 2, 3)])
    yield from node("ArgMax-channels", [(1, 21, 512, 512)], axis=1)
    yield from node("ArgMax-words", [(8, 151936)], types=(f32, f16), axis=1)
    yield from node("ArgMin", [BLOCK], types=(f32, i32), axis=2)


def scans_and_rankings() -> Iterator[Case]:
    yield from node("CumSum", [BLOCK], [i64(2)], types=(f32, i64))
    yield from node("CumSum-middle", [BLOCK], [i64(1)], types=(f32, f64))
    yield from node("CumProd", [near_one], [i64(2)], opset=26)
    yield from node("TopK-words", [(8, 151936)], [longs(50)], types=(f32, f64, i64), outputs=2)
    yield from node("TopK-boxes", [(1, 672000)], [longs(300)], outputs=2)
    yield from node("TopK-all", [(16, 4096)], [longs(4096)], outputs=2)
    yield from node("Unique", [indices(5000, 100000)], types=(i64,), outputs=4)
    yield from node(MICROSOFT + "Unique", [indices(5000, 100000, dtype=f32)], outputs=3)


def softmaxes() -> Iterator[Case]:
    for name in ("Softmax", "LogSoftmax"):
        yield from node(name, [BLOCK], types=FLOATS)
        yield from node(f"{name}-channels", [(1, 21, 256, 256)], axis=1)
    yield from node("Softmax-short-rows", [(100000, 4)])
    yield from node("Hardmax", [BLOCK])
    for name in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"):
        yield from node(name, [(1024, 1000), indices(1000, 1024)])


def normalizations() -> Iterator[Case]:
    channels = [(64,)] * 4
    features = [(768,)] * 2
    yield from node("LayerNormalization", [BLOCK], [(1024,)] * 2, types=FLOATS)
    yield from node("RMSNormalization", [TOKENS], features[:1], types=(f32, f16), opset=23)
    yield from node("SimplifiedLayerNormalization", [TOKENS], features[:1])
    yield from node(MICROSOFT + "SkipLayerNormalization", [TOKENS, TOKENS], features)
    yield from node(MICROSOFT + "SkipSimplifiedLayerNormalization", [TOKENS, TOKENS], features[:1])
    tables = [(8000, 768), (512, 768), None, *features]
    yield from node(MICROSOFT + "EmbedLayerNormalization", [indices(8000, 1, 512, dtype=i32), None], tables, outputs=2)
    yield from node("BatchNormalization", [IMAGE], channels, types=FLOATS)
    yield from node("InstanceNormalization", [IMAGE], channels[:2], types=(f32, f16))
    yield from node("GroupNormalization", [IMAGE], channels[:2], num_groups=8)
    yield from node("LpNormalization", [BLOCK], types=(f32, f64))
    yield from node("MeanVarianceNormalization", [IMAGE])
    yield from node("LRN", [(1, 96, 55, 55)], size=5)


def transforms() -> Iterator[Case]:
    yield from node("DFT-8192", [(16, 8192, 1)], onesided=1)
    yield from node("DFT-one-second", [(1, 48000, 1)], onesided=1)
    yield from node("DFT-inverse", [(200, 1024, 2)], inverse=1)
    yield from node("STFT", [(1, 441000, 1)], [np.array(1024), (4096,)])


def cases() -> list[Case]:
    return [*reductions(), *scans_and_rankings(), *softmaxes(), *normalizations(), *transforms()]
