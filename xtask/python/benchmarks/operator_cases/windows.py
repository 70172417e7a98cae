"""Convolutions, pools, resizes, sampling and boxes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.operator_cases.case import (
    IMAGE,
    MICROSOFT,
    SMALL_IMAGE,
    Case,
    boxes,
    f16,
    f32,
    f64,
    filled,
    floats,
    i32,
    i64,
    longs,
    node,
    signed,
    u8,
)

VOLUME = (1, 32, 32, 32, 32)
PHOTO = (1, 3, 480, 640)
HALVING: dict[str, Any] = {"kernel_shape": [2, 2], "strides": [2, 2]}


def convolutions() -> Iterator[Case]:
    filters = (64, 64, 3, 3)
    yield from node("Conv", [SMALL_IMAGE], [filters], types=(f32, f16), pads=[1] * 4)
    yield from node("Conv-pointwise", [SMALL_IMAGE], [(128, 64, 1, 1)])
    yield from node("Conv-stem", [(1, 3, 224, 224)], [(64, 3, 7, 7)], strides=[2, 2], pads=[3] * 4)
    yield from node("Conv-groups", [SMALL_IMAGE], [(64, 4, 3, 3)], group=16, pads=[1] * 4)
    yield from node("Conv-depthwise", [IMAGE], [(64, 1, 3, 3)], group=64, pads=[1] * 4)
    yield from node("Conv-depthwise-multiplied", [SMALL_IMAGE], [(128, 1, 3, 3)], group=64, pads=[1] * 4)
    yield from node("Conv-depthwise-volume", [VOLUME], [(32, 1, 3, 3, 3)], group=32, pads=[1] * 6)
    yield from node("Conv-volume", [(1, 16, 24, 24, 24)], [(16, 16, 3, 3, 3)], pads=[1] * 6)
    yield from node("Conv-video-patches", [(64, 3, 2, 14, 14)], [(1280, 3, 2, 14, 14)], strides=[2, 14, 14])
    yield from node("Conv-blur", [(1, 1, 720, 1280)], [(1, 1, 5, 5)])
    yield from node("Conv-blur-colours", [PHOTO], [(3, 1, 5, 5)], group=3, pads=[2] * 4)
    yield from node("Conv-to-one-channel", [IMAGE], [(1, 64, 3, 3)], pads=[1] * 4)
    yield from node("Conv-audio", [(1, 1, 160000)], [(1, 1, 129)], strides=[3])
    yield from node(MICROSOFT + "FusedConv", [SMALL_IMAGE], [filters], activation="Relu")
    yield from node("CausalConvWithState", [(1, 1024, 512)], [(1024, 1, 4)], outputs=2, opset=27)
    yield from node("DeformConv", [(1, 32, 48, 48), (32, 32, 3, 3), (1, 18, 46, 46)], opset=22)


def transposed() -> Iterator[Case]:
    yield from node("ConvTranspose", [SMALL_IMAGE], [(64, 32, 4, 4)], strides=[2, 2], pads=[1] * 4)
    yield from node("ConvTranspose-depthwise", [SMALL_IMAGE], [(64, 1, 4, 4)], strides=[2, 2], group=64)
    yield from node("ConvTranspose-groups", [SMALL_IMAGE], [(64, 4, 3, 3)], strides=[2, 2], group=16)
    yield from node("ConvTranspose-one-channel", [(1, 1, 240, 320)], [(1, 1, 4, 4)], strides=[2, 2])
    yield from node("ConvTranspose-audio", [(1, 256, 400)], [(256, 128, 16)], strides=[8])
    yield from node("ConvTranspose-volume", [(1, 32, 16, 16, 16)], [(32, 16, 2, 2, 2)], strides=[2] * 3)
    name = MICROSOFT + "ConvTransposeWithDynamicPads"
    yield from node(name, [SMALL_IMAGE], [(64, 32, 3, 3), longs(1, 1, 1, 1)], strides=[2, 2])
    yield from node("Col2Im", [(1, 32 * 9, 62 * 62)], [longs(64, 64), longs(3, 3)])


def pools() -> Iterator[Case]:
    yield from node("MaxPool", [IMAGE], types=(f32, f16, f64, u8), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for name in ("MaxPool", "AveragePool"):
        yield from node(f"{name}-halving", [IMAGE], **HALVING)
        yield from node(f"{name}-one-channel", [(1, 1, 480, 640)], kernel_shape=[9, 9], pads=[4] * 4)
        yield from node(f"{name}-small-planes", [(1, 512, 14, 14)], kernel_shape=[3, 3], pads=[1] * 4)
        yield from node(f"{name}-volume", [VOLUME], kernel_shape=[2] * 3, strides=[2] * 3)
        yield from node(f"{name}-audio", [(1, 64, 16000)], kernel_shape=[4], strides=[4])
    yield from node("MaxPool-positions", [IMAGE], outputs=2, **HALVING)
    yield from node("MaxUnpool", [SMALL_IMAGE, lambda _: np.arange(0, 1 << 20, 4).reshape(SMALL_IMAGE)], **HALVING)
    yield from node("LpPool", [IMAGE], **HALVING)
    for name in ("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"):
        yield from node(name, [IMAGE])
    yield from node("GlobalAveragePool-small-planes", [(4, 2048, 7, 7)])


def resizes() -> Iterator[Case]:
    doubled = floats(1, 1, 2, 2)
    yield from node("Resize-nearest", [SMALL_IMAGE], [None, doubled], types=(f32, u8))
    yield from node("Resize-nearest-photo", [PHOTO], [None, None, longs(1, 3, 600, 777)])
    yield from node("Resize-linear", [SMALL_IMAGE], [None, doubled], types=(f32, f16), mode="linear")
    yield from node(
        "Resize-linear-photo", [(1, 480, 640, 3)], [None, None, longs(1, 600, 777, 3)], types=(f32, u8), mode="linear"
    )
    yield from node("Resize-cubic", [(1, 16, 64, 64)], [None, doubled], mode="cubic")
    smaller = [None, None, longs(1, 3, 224, 224)]
    yield from node("Resize-smaller", [(1, 3, 1080, 1920)], smaller, mode="linear")
    yield from node("Resize-antialias", [(1, 3, 1080, 1920)], smaller, mode="linear", antialias=1)
    yield from node("Resize-volume", [(1, 16, 32, 32, 32)], [None, floats(1, 1, 2, 2, 2)], mode="linear")
    yield from node("Upsample", [SMALL_IMAGE], [doubled], opset=9)


def sampling() -> Iterator[Case]:
    for name in ("GridSample", MICROSOFT + "GridSample"):
        yield from node(name, [IMAGE, signed(1, 128, 128, 2)])
    yield from node("AffineGrid", [(4, 2, 3)], [longs(4, 3, 256, 256)])
    features = (1, 256, 80, 80)
    pooling: dict[str, Any] = {"output_height": 7, "output_width": 7, "spatial_scale": 0.125}
    yield from node("RoiAlign", [features, boxes(100), np.zeros(100, i64)], **pooling)
    numbered = np.pad(boxes(100), [(0, 0), (1, 0)])
    yield from node("MaxRoiPool", [features, numbered], pooled_shape=[7, 7], spatial_scale=0.125)
    crops = [features, boxes(100) / 640, np.zeros(100, i32)]
    yield from node(MICROSOFT + "CropAndResize", crops, [np.array([7, 7], i32)])


def few_good_scores(_: type) -> Any:
    scores = filled(f32, (1, 80, 8400)) / 100
    scores[0, 0, :300] = 0.3 + filled(f32, (300,)) / 2
    return scores


def suppression() -> Iterator[Case]:
    limits = [longs(100), floats(0.5), floats(0.25)]
    yield from node("NonMaxSuppression-classes", [boxes(8400)[None], few_good_scores], limits)
    yield from node("NonMaxSuppression-crowd", [boxes(2000)[None], (1, 1, 2000)], [longs(1000), floats(0.5)])


def cases() -> list[Case]:
    return [*convolutions(), *transposed(), *pools(), *resizes(), *sampling(), *suppression()]
