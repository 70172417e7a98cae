"""Operators that rearrange, pick or place elements."""

from collections.abc import Iterator

import numpy as np

from benchmarks.operator_cases.case import (
    BLOCK,
    IMAGE,
    MICROSOFT,
    Case,
    f16,
    f32,
    floats,
    i32,
    i64,
    indices,
    longs,
    node,
    typed,
    u8,
)


def views() -> Iterator[Case]:
    for name in ("Identity", "Flatten", "Squeeze"):
        yield from node(name, [IMAGE])
    yield from node("Reshape", [IMAGE], [longs(64, -1)])
    yield from node("Unsqueeze", [IMAGE], [longs(0)])
    yield from node(MICROSOFT + "ExpandDims", [IMAGE], [i32(0)])
    yield from node("Transpose", [(1024, 1024)], types=(f32, f16, i64, u8))
    yield from node("Transpose-photo", [(640, 640, 3)], types=(f32, u8), perm=[2, 0, 1])
    yield from node("Transpose-planes", [(3, 640, 640)], types=(f32, u8), perm=[1, 2, 0])
    yield from node("Transpose-heads", [(1, 512, 12, 64)], perm=[0, 2, 1, 3])
    yield from node("Slice", [IMAGE], [longs(8, 8), longs(120, 120), longs(2, 3)])
    yield from node("Slice-every-other", [IMAGE], [longs(0), longs(128), longs(3), longs(2)], types=(f32, u8))
    yield from node("Slice-backwards", [(640, 640, 3)], [longs(-1), longs(-4), longs(2), longs(-1)], types=(f32, u8))
    yield from node("DynamicSlice", [IMAGE], [longs(8), longs(56), longs(1)], opset=9)
    yield from node("Crop", [IMAGE], opset=7, border=[8, 8, 8, 8])
    yield from node("Expand", [(4, 1, 1024)], [longs(*BLOCK)])
    yield from node("Expand-last", [(640, 640, 1)], [longs(640, 640, 3)])
    for mode in ("DCR", "CRD"):
        yield from node(f"DepthToSpace-{mode}", [IMAGE], blocksize=2, mode=mode)
    yield from node("SpaceToDepth", [IMAGE], blocksize=2)
    yield from node(MICROSOFT + "UnfoldTensor", [(4, 65536)], dim=1, size=400, step=160)


def joins() -> Iterator[Case]:
    yield from node("Concat", [IMAGE, IMAGE], axis=1)
    yield from node("Concat-last", [(100000, 2)] * 3, axis=1)
    yield from node("Split", [BLOCK], outputs=4, axis=2, num_outputs=4)
    yield from node("Tile", [(4, 64, 256)], [longs(1, 4, 4)])
    yield from node("Tile-last", [(640, 640, 1)], [longs(1, 1, 3)], types=(f32, u8))
    margins = longs(0, 0, 2, 2, 0, 0, 2, 2)
    for mode in ("constant", "reflect", "edge", "wrap"):
        yield from node(f"Pad-{mode}", [IMAGE], [margins], mode=mode)
    yield from node("Pad-channels", [(640, 640, 3)], [longs(0, 0, 0, 0, 0, 1)], types=(f32, u8))
    yield from node(MICROSOFT + "Pad", [IMAGE], [margins])
    yield from node("CenterCropPad", [(480, 640, 3)], [longs(512, 512, 3)])


def gathers() -> Iterator[Case]:
    yield from node("Gather-rows", [(8000, 768), indices(8000, 1024)], types=(f32, f16))
    yield from node("Gather-last", [BLOCK, indices(1024, 512)], types=(f32, u8), axis=2)
    yield from node("Gather-table", [(256,), indices(256, *BLOCK)])
    yield from node("GatherElements", [BLOCK, indices(1024, *BLOCK)], types=(f32, i64), axis=2)
    yield from node("GatherElements-middle", [BLOCK, indices(256, *BLOCK)], axis=1)
    for name in ("GatherND", MICROSOFT + "GatherND"):
        yield from node(name, [(256, 256, 64), indices(256, 16384, 2)])
    yield from node("GatherND-elements", [(1024, 1024), indices(1024, 200000, 2)])
    yield from node("Compress", [BLOCK, typed(bool, 256)], axis=1)
    yield from node("Compress-elements", [(1 << 20,), typed(bool, 1 << 20)])
    yield from node("NonZero", [BLOCK], types=(bool, f32))
    yield from node("ReverseSequence", [(256, 8, 512), np.full(8, 200)])
    yield from node("Trilu", [BLOCK], types=(f32, i64, bool))
    yield from node(MICROSOFT + "Trilu", [BLOCK], upper=0)


def scatters() -> Iterator[Case]:
    spread = [BLOCK, indices(1024, *BLOCK), BLOCK]
    yield from node("Scatter", spread, opset=10, axis=2)
    yield from node("ScatterElements", spread, axis=2, reduction="add")
    rows = [(8192, 128), lambda _: np.random.default_rng(0).permutation(8192)[:4096, None], (4096, 128)]
    yield from node("ScatterND", rows)
    yield from node("ScatterND-add", rows, reduction="add")
    yield from node("ScatterND-elements", [(1024, 1024), indices(1024, 200000, 2), (200000,)], reduction="add")
    yield from node("TensorScatter", [(1, 8, 1024, 128), (1, 8, 128, 128), longs(300)], opset=24)
    yield from node("OneHot", [indices(1000, 1024)], [longs(1000), floats(0, 1)])
    blocked = [indices(1000, 8, 256), (8, 50000)]
    yield from node(MICROSOFT + "NGramRepeatBlock", blocked, ngram_size=3)


def cases() -> list[Case]:
    return [*views(), *joins(), *gathers(), *scatters()]
