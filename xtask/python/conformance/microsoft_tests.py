"""Compares the operators of the domain `com.microsoft` with ONNX Runtime, one node at a time.

Arguments name the operators to check. Without any, all are.
"""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper

from conformance.one_node import Case, Weight, check_all, codes, floats, ints, longs, random, weight


def fused() -> Iterator[Case]:
    x, vector = floats(2, 5, 8), weight(8)
    yield from (Case(name, [x], {}) for name in ("Gelu", "FastGelu", "QuickGelu"))
    yield from (Case(name, [x, vector], {}) for name in ("BiasGelu", "FastGelu"))
    yield Case("QuickGelu", [x], {"alpha": 1.0})
    yield Case("FusedMatMul", [x, floats(3, 5)], {"alpha": 0.5, "transA": 1, "transB": 1})
    yield Case("TransposeMatMul", [x, floats(3, 5)], {"alpha": 0.5, "transA": 1, "transB": 1})
    for a, b in itertools.product((0, 1), repeat=2):
        flips = {"transA": a, "transB": b, "transBatchA": 1, "transBatchB": 1}
        yield Case("FusedMatMul", [floats(4, 2, 3, 4), floats(4, 2, 3, 4)], flips)
    conv = [floats(1, 2, 5, 5), weight(3, 2, 3, 3), weight(3), floats(1, 3, 3, 3)]
    yield from (Case("FusedConv", conv, {"activation": name}) for name in ("Relu", "Tanh", "Sigmoid", "HardSwish"))
    for name, parameters in {"LeakyRelu": [0.2], "HardSigmoid": [0.3, 0.4], "Clip": [-1.0, 2.0]}.items():
        yield Case("FusedConv", conv[:3], {"activation": name, "activation_params": parameters, "strides": [2, 1]})
    gemm = {"activation_alpha": 0.3, "activation_beta": 0.4, "activation_gamma": 1.5, "transB": 1}
    activations = "Celu Elu HardSigmoid LeakyRelu ParametricSoftplus ScaledTanh Selu Softplus Softsign ThresholdedRelu"
    for name in activations.split():
        yield Case("FusedGemm", [floats(2, 8), weight(3, 8), weight(3)], gemm | {"activation": name})
    yield Case("LayerNormalization", [x, vector, weight(8)], {"epsilon": 0.1}, domain="")
    yield Case("SimplifiedLayerNormalization", [x, vector], {"epsilon": 0.1}, "y,inverse", domain="")
    yield Case("SkipLayerNormalization", [x, floats(5, 8), vector], {}, "y,mean,inverse")
    yield Case("SkipSimplifiedLayerNormalization", [x, floats(5, 8), vector], {}, "y,mean,inverse")
    yield Case("SkipLayerNormalization", [x, floats(2, 5, 8), vector, weight(8), weight(8)], {"epsilon": 0.1}, "y,,,s")
    yield Case("SkipSimplifiedLayerNormalization", [x, floats(2, 5, 8), vector, weight(8)], {"epsilon": 0.1}, "y,,,s")
    ids, mask, tables = ints([[3, 0, 6], [1, 5, 2]]), ints([[1, 1, 1], [1, 0, 0]]), [weight(7, 8), weight(7, 8)]
    yield Case("EmbedLayerNormalization", [ids, None, *tables, None, vector, weight(8)], {}, "y,n")
    yield Case(
        "EmbedLayerNormalization", [ids, mask, *tables, weight(2, 8), vector, vector, mask, 6 - ids], {}, "y,n,s"
    )


def quantized() -> Iterator[Case]:
    x, matrix, zeros = floats(2, 3, 40), Weight(codes(40, 6)), Weight(codes(6))
    yield Case("DynamicQuantizeMatMul", [x, matrix, weight(6), zeros, weight(6)], {})
    yield Case("MatMulIntegerToFloat", [codes(3, 40), matrix, floats(1), weight(6), codes(1), zeros, weight(6)], {})
    for direction, count, columns in (("forward", 1, ()), ("bidirectional", 2, (16,))):
        matrices = [Weight((codes(count, depth, 16) // 4).astype(np.int8) - 32) for depth in (40, 4)]
        scales = [Weight(floats(count, *columns) / 200), Weight(np.zeros((count, *columns), np.int8))]
        inputs = [floats(3, 1, 40), *matrices, weight(count, 32), None, floats(count, 1, 4), None, None, *scales * 2]
        yield Case("DynamicQuantizeLSTM", inputs, {"hidden_size": 4, "direction": direction}, "y,state,memory")
    # A standard operator, in forms that ONNX's own tests lack.
    for strides in ([1, 1], [2, 3]):
        inputs = [codes(2, 5, 7, 6), Weight(codes(4, 5, 3, 2)), codes(1)[0, ...], Weight(codes(1)[0, ...])]
        yield Case("ConvInteger", inputs, {"pads": [1, 0, 1, 1], "strides": strides}, domain="")
    for bits in (2, 4, 8):
        inputs = [x, Weight(codes(6, 3, 2 * bits)), weight(6, 3)]
        attributes = {"K": 40, "N": 6, "bits": bits, "block_size": 16}
        yield Case("MatMulNBits", inputs, attributes)
        yield Case("MatMulNBits", [*inputs, Weight(codes(6, -(-3 * bits // 8))), None, weight(6)], attributes)
        if bits == 4:
            yield Case("MatMulNBits", [*inputs, weight(6, 3)], attributes)
            groups = Weight(ints(random.permutation(48) // 16))
            # Beside these, ONNX Runtime ignores zero points that are packed.
            for zero_points in (None, weight(6, 3)):
                reordered = [floats(2, 3, 48), *inputs[1:], zero_points, groups]
                yield Case("MatMulNBits", reordered, attributes | {"K": 48})
    for kind in (0, 1):
        inputs = [x, Weight(codes(100)), Weight(abs(floats(13)))]
        yield Case("MatMulBnb4", inputs, {"K": 40, "N": 5, "block_size": 16, "quant_type": kind})
    yield Case("MatMulInteger16", [codes(3, 8).view(np.int16) // 4, codes(4, 10).view(np.int16) // 4], {})


def steps(dtype: Any, scale: float, *shape: int) -> list[Any]:
    """Quantised elements, their scale and their zero point. Without a shape, only the last two."""
    middle = np.iinfo(dtype).min + 128
    parameters = [Weight(np.array(scale, np.float32)), Weight(np.array(middle + random.integers(-9, 9), dtype))]
    return [codes(*shape).view(dtype), *parameters] if shape else parameters


def requantized() -> Iterator[Case]:
    for dtype in (np.uint8, np.int8):
        x, other, y = steps(dtype, 0.0313, 2, 3, 5, 4), steps(dtype, 0.0171, 3, 1, 4), steps(dtype, 0.0237)
        yield from (Case(name, [*x, *other, *y], {}) for name in ("QLinearAdd", "QLinearMul"))
        for zero in (3, 4):
            # Every other sum is an exact half.
            doubled = [Weight(np.array(0.5, np.float32)), Weight(np.array(zero, dtype))]
            yield Case("QLinearAdd", [*steps(dtype, 0.25, 8, 8), *steps(dtype, 0.25, 8, 8), *doubled], {})
        # Dequantising the second operand overflows.
        yield Case("QLinearMul", [*steps(dtype, 0.00313, 8, 8), *steps(dtype, 1e37, 8, 8), *steps(dtype, 3e36)], {})
        yield from (Case("QLinearLeakyRelu", x + y, {"alpha": 0.3}), Case("QLinearSigmoid", x + y, {}))
        yield Case("QLinearConcat", [*y, *x, *steps(dtype, 0.0171, 2, 1, 5, 4)], {"axis": 1})
        yield Case("QLinearWhere", [codes(5, 1) > 127, *x, *other, *y], {})
        for last in (0, 1):
            yield Case("QLinearGlobalAveragePool", x + y, {"channels_last": last})
            window = {"kernel_shape": [2, 3], "pads": [1, 0, 0, 1], "strides": [2, 1], "count_include_pad": last}
            yield Case("QLinearAveragePool", x + y, window | {"channels_last": last})
        yield Case("NhwcMaxPool", x[:1], {"kernel_shape": [2, 3], "pads": [1, 0, 0, 1], "ceil_mode": 1})
        for last, channels in ((0, 3), (1, 4)):
            taps = [
                Weight((codes(2, channels, 2, 2) // 4).astype(dtype)),
                *steps(dtype, 0.0011)[:1],
                Weight(np.zeros((), dtype)),
            ]
            yield Case("QLinearConv", [*x, *taps, *y], {"channels_last": last, "pads": [1, 0, 0, 1]})
        shares = [Weight(np.array(1 / 256, np.float32)), Weight(np.array(np.iinfo(dtype).min, dtype))]
        yield from (Case("QLinearSoftmax", x + shares, {"opset": opset, "axis": 2}) for opset in (11, 13))
        yield from (Case("DequantizeLinear", x, {}), Case("QuantizeLinear", [floats(2, 9), *y], {}))
    a, bias, y = steps(np.uint8, 0.0313, 3, 40), Weight(ints(codes(6))), steps(np.uint8, 0.37)
    b = [Weight((codes(6, 40) // 4).astype(np.int8) - 32), Weight(abs(floats(6)) / 9), Weight(np.zeros(6, np.int8))]
    yield from (Case("QGemm", [*a, *b, bias, *result], {"transB": 1, "alpha": 0.7}) for result in ([], y))
    yield Case("QGemm", [*a, *steps(np.uint8, 0.02, 3, 5)], {"transA": 1})

    tables = [Weight(codes(*shape)) for shape in ((7, 8), (7, 8), (2, 8), (8,), (8,))]
    scales, zeros = zip(*(steps(np.uint8, scale / 100) for scale in range(1, 6)), strict=True)
    ids, mask = ints([[3, 0, 6], [1, 5, 2]]), ints([[1, 1, 1], [1, 0, 0]])
    yield Case("QEmbedLayerNormalization", [ids, mask, *tables, mask, *scales, *zeros], {"epsilon": 0.1}, "y,n")
    x = steps(np.uint8, 0.01, 2, 3, 8)
    for w in (steps(np.uint8, 0.005), [Weight(abs(floats(24)) / 200), Weight(codes(24))]):
        projection = [x[0], Weight(codes(8, 24)), weight(24), x[1], w[0]]
        yield Case("QAttention", [*projection, mask, x[2], w[1]], {"num_heads": 2})
        inputs = [*projection, None, x[2], w[1], floats(2, 2, 2, 4, 4)]
        yield Case("QAttention", inputs, {"num_heads": 2, "unidirectional": 1}, "y,present")
    for bits in (2, 4, 8):
        inputs, attributes = [Weight(codes(7, 6 * bits)), ids - 1, weight(7, 3)], {"bits": bits, "block_size": 16}
        yield Case("GatherBlockQuantized", inputs, attributes)
        yield Case("GatherBlockQuantized", [*inputs, Weight(codes(7, -(-3 * bits // 8)))], attributes)
    for nibbles in map(helper.tensor_dtype_to_np_dtype, (onnx.TensorProto.INT4, onnx.TensorProto.UINT4)):
        inputs = [Weight((codes(7, 40) % 16).astype(nibbles)), ids, weight(7, 3)]
        for zero_points in ([], [Weight((codes(7, 3) % 16).astype(nibbles))]):
            yield Case("GatherBlockQuantized", inputs + zero_points, {"block_size": 16})
        for gathered, blocked in ((0, 0), (1, 0), (1, 1), (0, 1)):
            blocks = [20, 40, 2]
            blocks[blocked] = -(-blocks[blocked] // 16)
            inputs = [Weight((codes(20, 40, 2) % 16).astype(nibbles)), ids * 3 - 1, weight(*blocks)]
            axes = {"block_size": 16, "gather_axis": gathered, "quantize_axis": blocked}
            yield Case("GatherBlockQuantized", [*inputs, Weight((codes(*blocks) % 16).astype(nibbles))], axes)


def attention() -> Iterator[Case]:
    x, projection, bias = floats(2, 3, 8), [weight(8, 24), weight(24)], floats(1, 2, 3, 3)
    masks = [None, ints([3, 1]), ints([3, 2, 1, 0]), ints([[1, 1, 0], [1, 0, 1]]), ints(np.ones((2, 1, 1)) * np.tri(3))]
    for mask in [*masks, ints([3, 2, 0, 3, 6, 0, 3, 6])]:
        yield Case("Attention", [x, *projection, mask], {"num_heads": 2})
    yield Case("Attention", [x, weight(8, 20), weight(20)], {"num_heads": 2, "qkv_hidden_sizes": [8, 8, 4]})
    yield Case("Attention", [x, *projection, masks[3], None, bias], {"num_heads": 2, "mask_filter_value": -2.0})
    causal = {"num_heads": 2, "unidirectional": 1, "scale": 0.3}
    yield Case("Attention", [x, *projection, ints([7, 5]), floats(2, 2, 2, 4, 4)], causal, "y,present")
    pair, past = [floats(2, 3, 8), floats(2, 3, 8)], [floats(2, 2, 4, 4), floats(2, 2, 4, 4)]
    yield Case(
        "MultiHeadAttention", [x, floats(2, 3, 8), floats(2, 3, 6), weight(22), masks[3], bias], {"num_heads": 2}
    )
    yield Case("MultiHeadAttention", [x, *pair, None, None, None, *past], causal, "y,keys,values")
    yield Case("MultiHeadAttention", [x, *past, weight(24), ints([4, 2])], {"num_heads": 2})
    yield Case("MultiHeadAttention", [x, *pair, None, masks[3], bias], {"num_heads": 2}, "y,,,scores")
    token = [floats(2, 1, 8) for _ in range(3)]
    yield Case("MultiHeadAttention", [*token, None, None, None, *past, ints([2])], {"num_heads": 2}, "y,keys,values")


def rotary() -> Iterator[Case]:
    tables, places = [weight(9, 2), weight(9, 2)], np.array([[4, 0, 8], [1, 2, 3]])
    for interleaved, positions in itertools.product((0, 1), (places, np.array([5]))):
        yield Case("RotaryEmbedding", [floats(2, 3, 8), positions, *tables], {"interleaved": interleaved})
        partial = {"interleaved": interleaved, "num_heads": 2, "rotary_embedding_dim": 4}
        yield from (
            Case("RotaryEmbedding", [x, positions, *tables], partial) for x in (floats(2, 3, 12), floats(2, 2, 3, 6))
        )
    # With tables for a whole head, ONNX Runtime finds the right row only for position 0.
    whole = [floats(2, 1, 16), np.zeros((2, 1), np.int64), weight(9, 4), weight(9, 4)]
    yield Case("RotaryEmbedding", whole, {"num_heads": 2, "rotary_embedding_dim": 4})
    yield Case("RotaryEmbedding", [floats(2, 3, 8), places, *tables], {"scale": 2.0, "is_packed_batching": 1})


def grouped() -> Iterator[Case]:
    options: list[dict[str, Any]] = [{}, {"local_window_size": 2, "scale": 0.2}, {"softcap": 1.5}, {"do_rotary": 1}]
    options += [{"causal": 0}, {"smooth_softmax": 1}, {"qk_output": 1}, {"qk_output": 2}]
    # A prompt, a padded one, a later one, a token, and a token for a cache with room and two lengths.
    steps = [(3, 0, [3, 3]), (4, 0, [4, 1]), (3, 4, [7]), (1, 4, [5, 5]), (1, 8, [5, 3])]
    for (new, room, totals), more in itertools.product(steps, options):
        batch, lengths = len(totals), [ints(totals) - 1, ints(max(totals))]
        is_held = np.arange(room)[:, None] < (ints(totals) - new)[:, None, None, None]
        past = [np.where(is_held, floats(batch, 2, room, 16), np.nan) for _ in range(2)]
        inputs = [floats(batch, new, 64), floats(batch, new, 32), floats(batch, new, 32), *past, *lengths]
        tables = [weight(9, 8), weight(9, 8)] if "do_rotary" in more else []
        outputs = "y,keys,values,scores" if "qk_output" in more else "y,keys,values"
        yield Case("GroupQueryAttention", inputs + tables, {"num_heads": 4, "kv_num_heads": 2} | more, outputs)
    # Caches of one window, which these steps leave full: beyond the tokens that it holds, a cache may hold anything.
    windowed = {"num_heads": 4, "kv_num_heads": 2, "local_window_size": 4, "sliding_window_cache": 1, "do_rotary": 1}
    for room, (new, total) in itertools.product((4, 7), [(1, 7), (3, 7), (1, 11), (4, 11), (11, 11), (9, 19)]):
        past = [floats(1, 2, room, 16) for _ in range(2)]
        inputs = [floats(1, new, 64), floats(1, new, 32), floats(1, new, 32), *past, ints([total - 1]), ints(total)]
        yield Case("GroupQueryAttention", [*inputs, weight(20, 8), weight(20, 8)], windowed, "y,keys,values")
    packed = [floats(1, 3, 256), None, None, None, None, ints([2]), ints(3), weight(9, 8), weight(9, 8)]
    attributes = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "rotary_interleaved": 1}
    yield Case("GroupQueryAttention", [*packed, np.array([[2, 5, 4]]), floats(1, 4, 3, 3)], attributes, "y,keys,values")
    yield Case("GroupQueryAttention", [*packed, None, None, weight(4)], attributes, "y,keys,values")


def hybrid() -> Iterator[Case]:
    for length, activation in ((1, "none"), (5, "silu")):
        inputs = [floats(2, 3, length), weight(3, 1, 4), weight(3), floats(2, 3, 3)]
        attributes = {"activation": activation, "ndim": 1, "state_window": 0}
        yield Case("CausalConvWithState", inputs, attributes, "y,state")
    yield Case("CausalConvWithState", [floats(2, 3, 5), weight(3, 1, 3)], {"dilation": 2}, "y,state")
    x = floats(2, 3, 8)
    yield Case("GatedAdd", [x, floats(2, 3, 8), floats(2, 3, 1)], {})
    yield Case("GatedRMSNorm", [x, weight(4), floats(2, 3, 8)], {})
    yield Case("GatedRMSNorm", [x, weight(8), floats(2, 3, 8)], {"activation": "sigmoid", "epsilon": 0.1})
    yield Case("LinearAttentionGate", [x, weight(8), weight(8)], {})
    yield Case("LinearAttentionGate", [x, weight(8), weight(8), floats(2, 3, 8)], {}, "decay,rate")
    for queries, keys, values in ((2, 2, 2), (4, 2, 2), (2, 2, 4), (4, 2, 4)):
        inputs = [floats(2, 3, queries * 4), floats(2, 3, keys * 4) / 2, floats(2, 3, values * 5)]
        inputs += [floats(2, values, 4, 5), -abs(floats(2, 3, values)), abs(floats(2, 3, values)) / 2]
        yield Case("LinearAttention", inputs, {"q_num_heads": queries, "kv_num_heads": values}, "y,state")
    angles = [random.integers(0, 9, (3, 2, 3)), weight(9, 8), weight(9, 8)]
    for layout in (0, 1):
        sections = {"mrope_section": [5, 2, 1], "mrope_layout": layout}
        yield Case("MRotaryEmbedding", [floats(2, 2, 3, 16), *angles], sections | {"interleaved": layout})
        yield Case(
            "MRotaryEmbedding", [floats(2, 3, 40), *angles], sections | {"num_heads": 2, "rotary_embedding_dim": 16}
        )


def experts() -> Iterator[Case]:
    """Five experts of width 32, with an inner width of 64."""
    tokens = [floats(2, 7, 32), floats(14, 5)]
    swiglu = {"activation_type": "swiglu", "swiglu_fusion": 1, "k": 2}
    limited = swiglu | {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 2.0}
    for normalizes in (0, 1):
        routing = {"normalize_routing_weights": normalizes}
        for attributes in (swiglu, limited):
            layers = [weight(5, 128, 32), weight(5, 128), weight(5, 32, 64), weight(5, 32)]
            yield Case("MoE", tokens + layers, attributes | routing)
        for bits, block in itertools.product((4, 8), (0, 32)):
            layers, zeros = [], []
            for columns, depth in ((128, 32), (32, 64)):
                shape = (5, columns, depth // block) if block else (5, columns)
                layers += [Weight(codes(5, columns, depth * bits // 8)), Weight(floats(*shape) / 2**bits)]
                layers.append(weight(5, columns))
                zeros.append(Weight(codes(*shape[:-1], -(-shape[-1] * bits // 8))))
            attributes = limited | routing | {"expert_weight_bits": bits} | ({"block_size": block} if block else {})
            yield Case("QMoE", tokens + layers, attributes)
            yield Case("QMoE", [*tokens, *layers, None, None, None, *zeros], attributes)
            yield Case("QMoE", [*tokens, *layers, *[None] * 6, abs(floats(14, 5))], attributes)
    for name in ("relu", "gelu", "silu", "identity"):
        inputs = [floats(3, 32), floats(3, 5), weight(5, 64, 32), None, weight(5, 32, 64)]
        yield Case("MoE", inputs, {"activation_type": name})


def tensors() -> Iterator[Case]:
    x = floats(2, 3, 5, 4)
    yield from (Case("ExpandDims", [x, ints(axis)], {}) for axis in (1, -1))
    yield Case("GatherND", [x, ints([[1, 2], [0, 0]])], {})
    yield from (Case("Trilu", [x, np.array(1)], {"upper": upper}) for upper in (0, 1))
    yield Case("Pad", [x, longs(0, 0, 1, 2, 0, 1, 0, -1).reshape(1, 8), floats(1)], {})
    yield Case("Pad", [x, longs(0, 0, 1, 2, 0, 1, 0, 1)], {"mode": "reflect"})
    yield from (Case("Range", [ints([1]), ints([9]), *step], {}) for step in ([], [ints(3)]))
    yield Case("Unique", [np.array([2, 1, 2, 3, 1], np.float32)], {}, "y,places,counts")
    yield from (Case("UnfoldTensor", [x], {"dim": dim, "size": 2, "step": 2}) for dim in (2, -1))
    yield from (Case("CDist", [floats(3, 4), floats(5, 4)], {"metric": name}) for name in ("euclidean", "sqeuclidean"))
    yield Case("Inverse", [floats(2, 3, 3) / 4 + np.eye(3, dtype=np.float32)[::-1]], {})
    tokens = longs(1, 2, 3, 1, 2, 4, 4, 0, 4, 4).reshape(2, 5)
    yield from (Case("NGramRepeatBlock", [tokens, floats(2, 6)], {"ngram_size": size}) for size in (1, 2, 3, 5, 7))
    yield Case("GridSample", [x, floats(2, 3, 3, 2)], {"mode": "bicubic", "padding_mode": "border"})
    transposed = [x, weight(3, 2, 3, 3), longs(1, 0, 2, 1), weight(2)]
    yield Case("ConvTransposeWithDynamicPads", transposed, {"strides": [2, 2], "output_padding": [1, 0]})
    boxes = np.array([[0, 0, 1, 1], [0.1, 0.3, 0.8, 0.6], [0.9, -0.3, 0.2, 1.2]], np.float32)
    for mode, size in itertools.product(("bilinear", "nearest"), ([3, 4], [1, 1])):
        yield Case("CropAndResize", [x, boxes, ints([1, 0, 1]), ints(size)], {"mode": mode, "extrapolation_value": 7.0})


def cases() -> list[Case]:
    return [
        *fused(),
        *quantized(),
        *attention(),
        *rotary(),
        *grouped(),
        *requantized(),
        *tensors(),
        *hybrid(),
        *experts(),
    ]


if __name__ == "__main__":
    sys.exit(check_all("com.microsoft", cases(), sys.argv[1:]))
