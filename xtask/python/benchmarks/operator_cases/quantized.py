"""Operators on 8-bit and 4-bit numbers."""

from collections.abc import Iterator

import numpy as np

from benchmarks.operator_cases.case import (
    BLOCK,
    IMAGE,
    MICROSOFT,
    SMALL_IMAGE,
    Case,
    f32,
    i8,
    i32,
    indices,
    node,
    typed,
    u8,
)

# The scale and the zero point of an input, of weights, and of a sum of their products.
INPUT = [f32(0.1), u8(3)]
WEIGHTS = [f32(0.01), i8(0)]
SUM = [f32(9), u8(0)]
ROWS = (256, 512)
MATRIX = typed(i8, 512, 512)


def conversions() -> Iterator[Case]:
    for domain in ("", MICROSOFT):
        yield from node(domain + "QuantizeLinear", [BLOCK], [f32(0.01), u8(3)])
        yield from node(domain + "DequantizeLinear", [BLOCK], INPUT, types=(u8,))
    yield from node("DequantizeLinear-per-axis", [BLOCK], [typed(f32, 256)], types=(i8,), axis=1)
    yield from node("DynamicQuantizeLinear", [BLOCK], outputs=3)


def products() -> Iterator[Case]:
    yield from node("MatMulInteger", [ROWS], [MATRIX, u8(3)], types=(u8,))
    yield from node("MatMulInteger-two-activations", [(6, 512, 64), (6, 64, 512)], [u8(3), u8(5)], types=(u8,))
    yield from node("QLinearMatMul", [ROWS], [*INPUT, MATRIX, *WEIGHTS, *SUM], types=(u8,))
    yield from node(MICROSOFT + "QGemm", [ROWS], [*INPUT, MATRIX, *WEIGHTS, None, *SUM], types=(u8,))
    yield from node(MICROSOFT + "MatMulIntegerToFloat", [ROWS], [MATRIX, INPUT[0], WEIGHTS[0]], types=(u8,))
    yield from node(MICROSOFT + "DynamicQuantizeMatMul", [ROWS], [MATRIX, *WEIGHTS])
    projection = [typed(i8, 512, 1536), typed(f32, 1536), f32(0.01), f32(0.001)]
    yield from node(MICROSOFT + "QAttention", [(1, *ROWS)], projection, types=(u8,), num_heads=8)
    gates = typed(i8, 1, 128, 512)
    scales = [np.full(1, 1e-4, f32), np.zeros(1, i8)] * 2
    layer = [gates, gates, None, None, None, None, None, *scales]
    yield from node(MICROSOFT + "DynamicQuantizeLSTM", [(500, 1, 128)], layer, hidden_size=128)
    for name, rows in {"token": 1, "prompt": 128}.items():
        nibbles = [typed(u8, 2048, 64, 16), (2048, 64)]
        yield from node(f"{MICROSOFT}MatMulNBits-{name}", [(rows, 2048)], nibbles, K=2048, N=2048, block_size=32)
    codes = [typed(u8, 1 << 19), (1 << 14,)]
    yield from node(MICROSOFT + "MatMulBnb4", [(16, 1024)], codes, K=1024, N=1024, block_size=64, quant_type=1)


def convolutions() -> Iterator[Case]:
    yield from node("ConvInteger", [SMALL_IMAGE], [(64, 64, 3, 3)], types=(u8,))
    full = [*INPUT, typed(i8, 64, 64, 3, 3), *WEIGHTS, *SUM]
    yield from node("QLinearConv", [SMALL_IMAGE], full, types=(u8,), auto_pad="SAME_UPPER")
    yield from node(MICROSOFT + "QLinearConv", [SMALL_IMAGE], full, types=(u8,), channels_last=1)
    depthwise = [*INPUT, typed(i8, 64, 1, 3, 3), *WEIGHTS, *SUM]
    yield from node("QLinearConv-depthwise", [SMALL_IMAGE], depthwise, types=(u8,), group=64)


def on_bytes() -> Iterator[Case]:
    result = [f32(0.2), u8(9)]
    for name in ("QLinearAdd", "QLinearMul"):
        yield from node(MICROSOFT + name, [BLOCK], [*INPUT, BLOCK, *INPUT, *result], types=(u8,))
    for name in ("QLinearLeakyRelu", "QLinearSigmoid", "QLinearGlobalAveragePool"):
        yield from node(MICROSOFT + name, [IMAGE], INPUT + result, types=(u8,))
    shares = [*INPUT, f32(1 / 256), u8(0)]
    yield from node(MICROSOFT + "QLinearSoftmax", [BLOCK], shares, types=(u8,), opset_=13)
    name = MICROSOFT + "QLinearAveragePool"
    yield from node(name, [IMAGE], INPUT + result, types=(u8,), kernel_shape=[2, 2], strides=[2, 2])
    yield from node(MICROSOFT + "NhwcMaxPool", [(1, 128, 128, 64)], types=(u8,), kernel_shape=[3, 3], strides=[2, 2])
    yield from node(MICROSOFT + "QLinearConcat", [f32(0.2), u8(0), IMAGE, *INPUT, IMAGE], INPUT, types=(u8,), axis=1)
    either = [typed(bool, *BLOCK), BLOCK]
    yield from node(MICROSOFT + "QLinearWhere", either, [*INPUT, BLOCK, *INPUT, *result], types=(u8,))


def embeddings() -> Iterator[Case]:
    table = [typed(u8, 8000, 384), indices(8000, 512), (8000, 24)]
    yield from node(MICROSOFT + "GatherBlockQuantized", table, bits=4, block_size=32)
    tables = [(8000, 768), (512, 768), None, (768,), (768,), None]
    scales = [f32(0.01), f32(0.01), None, f32(0.01), f32(0.01), u8(3), u8(3), None, u8(3), u8(3)]
    words = [indices(8000, 1, 512, dtype=i32), None]
    yield from node(MICROSOFT + "QEmbedLayerNormalization", words, tables + scales, types=(u8,), outputs=2)


def cases() -> list[Case]:
    return [*conversions(), *products(), *convolutions(), *on_bytes(), *embeddings()]
