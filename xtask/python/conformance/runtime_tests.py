"""Compares ONNX's own domain with ONNX Runtime, where the specification is silent or refuses what that runs.

Arguments name the operators to check. Without any, all are.
"""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import parser

from conformance.one_node import Case, Weight, check_all, floats, ints, longs, weight


def case(operator: str, *inputs: Any, opset: int = 19, outputs: str = "y", **attributes: Any) -> Case:
    return Case(operator, list(inputs), attributes, outputs, domain="", opset=opset)


def experimental() -> Iterator[Case]:
    x = floats(2, 3, 5, 4)
    for name in ("Affine", "ScaledTanh", "ParametricSoftplus"):
        yield case(name, x, opset=7, alpha=0.5, beta=1.5)
    yield case("ThresholdedRelu", x, opset=7, alpha=0.5)
    yield case("Scale", x, opset=7, scale=0.5)
    yield case("ImageScaler", x, opset=7, scale=0.5, bias=[1.0, 2.0, 3.0])
    yield case("Crop", x, opset=7, border=[1, 2, 0, 1])
    yield case("Crop", x, opset=7, border=[1, 2, 0, 1], scale=[3, 2])
    yield case("DynamicSlice", x, longs(1, -2), longs(9, -1), opset=9)
    yield case("DynamicSlice", x, longs(1), longs(3), longs(2), opset=9)
    for across, divides in itertools.product((0, 1), repeat=2):
        yield case("MeanVarianceNormalization", x, opset=7, across_channels=across, normalize_variance=divides)


def empty() -> Iterator[Case]:
    x = floats(2, 3, 4)
    for parts in ([floats(0, 0, 4), x], [x, floats(7, 0, 4), x], [floats(5, 0, 4), floats(2, 0, 4)]):
        yield case("Concat", *parts, axis=1)
    yield from (case("Squeeze", floats(1, 3, 1), axes) for axes in (longs(), Weight(longs()), longs(0, 0)))
    yield case("Reshape", floats(0, 3, 2), longs(0, -1), allowzero=1)
    yield case("Reshape", floats(2, 0, 3), longs(-1, 0, 1), allowzero=1)
    yield case("ReduceSum", x, longs(1, -2))
    yield case("ReduceMax", Weight(floats()), longs(0))
    yield case("Split", x, longs(), opset=13, axis=2, outputs="y,rest")
    yield case("Hardmax", floats(2, 0))
    yield case("ArgMax", floats(0, 0), axis=1)
    yield case("Compress", floats(2), np.array([True, False, True]))
    for name, gates in {"RNN": 1, "GRU": 3, "LSTM": 4}.items():
        weights = [weight(2, gates * 3, 4), weight(2, gates * 3, 3), None]
        both_ways: dict[str, Any] = {"hidden_size": 3, "direction": "bidirectional", "outputs": "y,state"}
        yield case(name, x, *weights, ints([2, 0, 1]), floats(2, 3, 3), **both_ways)
        # ONNX Runtime's GRU aborts without steps.
        if name != "GRU":
            yield case(name, floats(0, 3, 4), *weights, None, floats(2, 3, 3), **both_ways)
    body = parser.parse_graph(
        "body (float[2] sum, float[2] x) => (float[2] next, float[2] y) { next = Add(sum, x) y = Neg(next) }"
    )
    scanned = [longs(3, 1), floats(2, 2), floats(2, 3, 2)]
    yield case("Scan", *scanned, opset=8, outputs="y,all", body=body, num_scan_inputs=1, directions=[1])


def windows() -> Iterator[Case]:
    x = floats(2, 17, 2, 7)
    for opset, taps, ceil in itertools.product((11, 19), ([3, 2], [4, 8], [5, 2]), (0, 1)):
        window: dict[str, Any] = {"opset": opset, "kernel_shape": taps, "strides": [3, 2], "ceil_mode": ceil}
        yield case("MaxPool", x, outputs="y,places", **window)
        yield from (case("AveragePool", x, count_include_pad=counts, **window) for counts in (0, 1))
        if opset == 19:
            yield case("LpPool", x, **window)
    for rule in ("SAME_UPPER", "SAME_LOWER", "VALID"):
        yield case("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2], pads=[1, 1, 1, 1], auto_pad=rule, ceil_mode=1)


def resizes() -> Iterator[Case]:
    x = floats(1, 1, 60, 33)
    scales = ([1 / 3, 0.2], [0.6, 1.1], [0.7, 1 / 7], [4 / 3, 1.2], [1.01, 1.02])
    roundings = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    for scale, mapping, rounding in itertools.product(scales, ("asymmetric", "half_pixel"), roundings):
        factors = Weight(np.array([1, 1, *scale], np.float32))
        yield case("Resize", x, None, factors, coordinate_transformation_mode=mapping, nearest_mode=rounding)
    yield case("Resize", x, None, np.array([1, 1, 1.01, 1.02], np.float32), mode="linear")


def ranked() -> Iterator[Case]:
    """Operators whose lowerings need to know a rank or a length."""
    x = floats(2, 3, 5, 4)
    yield case("Einsum", x, floats(1, 3, 6, 4), equation="...qd,...kd->...qk")
    yield case("Einsum", floats(3, 1), floats(4, 2), equation="ij,jk->ik")
    yield case("Einsum", floats(2, 3, 4), floats(1, 1, 2), equation="bij,bjk->bik")
    yield case("Conv", x, floats(2, 3, 2, 2))
    yield case("GridSample", x, floats(2, 3, 3, 2))
    yield case("AffineGrid", floats(2, 2, 3), longs(2, 1, 3, 4), opset=20)
    yield case("Col2Im", floats(1, 4, 6), longs(3, 4), longs(2, 2))
    yield case("Unique", np.array([[2, 1, 2], [0, 5, 0]], np.float32), axis=-1)
    yield case("Attention", x, floats(2, 3, 6, 4), floats(2, 3, 6, 2), opset=23)
    yield case("Attention", floats(2, 5, 8), floats(2, 6, 4), floats(2, 6, 4), opset=23, q_num_heads=2, kv_num_heads=1)
    yield case("RotaryEmbedding", x, floats(2, 5, 2), floats(2, 5, 2), opset=23)


def suppressions() -> Iterator[Case]:
    """The numbers lie on a coarse grid, so that scores tie, and boxes touch, repeat, lack area or are flipped."""
    boxes, scores = np.round(floats(2, 300, 4) * 2), np.round(floats(2, 3, 300) * 4) / 4
    boxes[0, :40, 1], boxes[1, :9, 2], scores[1, 1, :9] = np.nan, np.inf, -np.inf
    with_nan = np.where(floats(2, 3, 300) > 1, np.nan, scores).astype(np.float32)
    for centred, most, overlap in itertools.product((0, 1), (3, 2**63 - 1), (0, 0.25, 1)):
        limits = [Weight(longs(most)), Weight(np.array([overlap], np.float32))]
        yield case("NonMaxSuppression", boxes, scores, *limits, center_point_box=centred)
        yield case("NonMaxSuppression", boxes, with_nan, *limits, np.array([0], np.float32), center_point_box=centred)
    yield case("NonMaxSuppression", boxes, scores)
    yield case("NonMaxSuppression", boxes, scores, longs(-1))
    yield case("NonMaxSuppression", boxes, scores, longs(5), None, np.array(9, np.float32))
    for images, classes, count in ((0, 2, 3), (2, 0, 3), (2, 3, 0)):
        yield case("NonMaxSuppression", floats(images, count, 4), floats(images, classes, count), longs(5))


def transforms() -> Iterator[Case]:
    """The lengths are short, since ONNX Runtime loses digits at a long one that is no power of 2."""
    for length, parts in itertools.product((1, 13, 20, 64), (1, 2)):
        x = floats(2, 20, 3, parts)
        yield from (case("DFT", x, np.array(length), axis=1, inverse=inverse) for inverse in (0, 1))
        signal, step = floats(2, 130, 1), Weight(np.array(7))
        yield case("STFT", signal, step, weight(length), onesided=parts - 1)
    yield case("DFT", floats(2, 3, 21, 1), None, np.array(-2), opset=20, onesided=1)
    yield case("DFT", floats(2, 9, 2), opset=20, inverse=1, onesided=1)
    yield case("STFT", floats(2, 40), Weight(np.array(8)), None, Weight(np.array(16)))


def samples() -> Iterator[Case]:
    x = floats(2, 11, 9, 12)
    regions = np.sort(floats(20, 2, 2) * 9 + 10, axis=1).reshape(20, 4)
    for mode, ratio, mapping in itertools.product(("avg", "max"), (0, 3), ("half_pixel", "output_half_pixel")):
        pooling: dict[str, Any] = {"output_height": 2, "output_width": 3, "sampling_ratio": ratio, "spatial_scale": 0.5}
        yield case(
            "RoiAlign", x, regions, longs(0, 1).repeat(10), mode=mode, coordinate_transformation_mode=mapping, **pooling
        )
    for mode, outside, corners in itertools.product(("nearest", "linear"), ("zeros", "border", "reflection"), (0, 1)):
        yield case(
            "GridSample", x, floats(2, 5, 7, 2), opset=20, mode=mode, padding_mode=outside, align_corners=corners
        )
    yield case("GridSample", x, floats(2, 5, 7, 2), opset=20, mode="cubic")
    yield case("GridSample", floats(2, 3, 4, 5, 6), floats(2, 3, 2, 7, 3), opset=20)
    yield case(
        "Col2Im", floats(2, 12, 12), longs(6, 7), longs(2, 3), strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 1]
    )


def sequences() -> Iterator[Case]:
    cells: list[tuple[str, int, dict[str, Any]]] = [("LSTM", 4, {}), ("RNN", 1, {}), ("GRU", 3, {})]
    cells.append(("GRU", 3, {"linear_before_reset": 1}))
    for (name, gates, more), direction in itertools.product(cells, ("forward", "reverse", "bidirectional")):
        ways = 2 if direction == "bidirectional" else 1
        weights = [Weight(floats(ways, gates * 20, *rest) / 5) for rest in ([6], [20])]
        states = [floats(ways, 3, 20) for _ in range(2 if name == "LSTM" else 1)]
        inputs = [floats(5, 3, 6), *weights, weight(ways, 2 * gates * 20), ints([5, 2, 4]), *states]
        outputs = "y,state,memory" if name == "LSTM" else "y,state"
        yield case(name, *inputs, outputs=outputs, hidden_size=20, direction=direction, **more)
    heads = [floats(2, 4, 300, 8), floats(2, 2, 300, 8), floats(2, 2, 300, 6)]
    yield case("Attention", *heads, opset=23, is_causal=1)
    yield case("Attention", *heads, floats(4, 300, 300), opset=23, is_causal=1, softcap=2.0)


def cases() -> list[Case]:
    families = (experimental, empty, windows, resizes, ranked, suppressions, transforms, samples, sequences)
    return [each for family in families for each in family()]


if __name__ == "__main__":
    sys.exit(check_all("beyond the specification", cases(), sys.argv[1:]))
