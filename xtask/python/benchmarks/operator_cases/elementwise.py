"""Functions of the elements at one position, and casts."""

from collections.abc import Iterator

from onnx import TensorProto

from benchmarks.operator_cases.case import (
    BLOCK,
    FLOATS,
    IMAGE,
    MICROSOFT,
    NUMBERS,
    Case,
    f16,
    f32,
    f64,
    filled,
    i8,
    i32,
    i64,
    indices,
    node,
    number,
    signed,
    typed,
    u8,
    u32,
    u64,
)


def functions() -> Iterator[Case]:
    for name in ("Exp", "Log", "Sqrt", "Tanh", "Sigmoid", "Floor", "Sign", "IsNaN", "Sin", "Cos"):
        yield from node(name, [BLOCK], types=FLOATS)
    for name in (
        "Acos",
        "Asin",
        "Asinh",
        "Atan",
        "Atanh",
        "Ceil",
        "Cosh",
        "Erf",
        "Reciprocal",
        "Round",
        "Sinh",
        "Tan",
        "IsInf",
    ):
        yield from node(name, [BLOCK])
    yield from node("Acosh", [lambda dtype: filled(dtype, BLOCK) * 9 + 1])
    for name in ("Abs", "Neg"):
        yield from node(name, [BLOCK], types=(f32, f16, i8, i64))
    yield from node("Not", [BLOCK], types=(bool,))
    yield from node("BitwiseNot", [BLOCK], types=(i32, u64))


def activations() -> Iterator[Case]:
    x = signed(*BLOCK, scale=3)
    yield from node("Relu", [x], types=FLOATS)
    for name in ("LeakyRelu", "Gelu"):
        yield from node(name, [x], types=(f32, f16))
    for name in ("Celu", "Elu", "HardSigmoid", "HardSwish", "Mish", "Selu", "Shrink", "Softplus", "Softsign"):
        yield from node(name, [x])
    yield from node("ThresholdedRelu", [x])
    yield from node("Gelu-tanh", [x], approximate="tanh")
    yield from node("Swish", [x], opset=24)
    yield from node("PRelu", [signed(*IMAGE)], [(64, 1, 1)])
    yield from node("Dropout", [x])
    for name in ("Affine", "ScaledTanh", "ParametricSoftplus"):
        yield from node(name, [x], opset=7, alpha=0.5, beta=1.5)
    yield from node("Scale", [x], opset=7, scale=0.5)
    yield from node("ImageScaler", [(1, 3, 640, 640)], opset=7, scale=0.5, bias=[1.0, 2.0, 3.0])
    for name in ("Gelu", "QuickGelu"):
        yield from node(MICROSOFT + name, [x])
    for name in ("BiasGelu", "FastGelu"):
        yield from node(MICROSOFT + name, [x], [(1024,)])


def arithmetic() -> Iterator[Case]:
    pair = [BLOCK, BLOCK]
    for name in ("Add", "Div", "Max", "Greater"):
        yield from node(name, pair, types=(*NUMBERS, u32))
    for name in ("Sub", "Mul", "Min", "Equal", "Less", "LessOrEqual", "GreaterOrEqual"):
        yield from node(name, pair, types=(f32, i64, u64))
    for name in ("Sum", "Mean"):
        yield from node(name, [BLOCK] * 3)
    yield from node("Add-channels-last", [(640, 640, 3), (3,)], types=(f32, u8))
    yield from node("Mul-outer", [(1024, 1), (1, 1024)], types=(f32, i64))
    yield from node("Mod", pair, types=(i32, i64, u8))
    yield from node("Mod-fmod", pair, types=FLOATS, fmod=1)
    yield from node("Pow", [BLOCK], [number(2.2)], types=FLOATS)
    yield from node("Pow-square", [BLOCK], [number(2)], types=(f32, i64))
    yield from node("Pow-tensors", pair)
    yield from node("Pow-whole", [BLOCK, indices(5, *BLOCK)], types=(f32, i32))
    yield from node("Clip", [BLOCK], [number(0), number(6)], types=NUMBERS)
    yield from node("Where", [typed(bool, *BLOCK), *pair], types=(f32, i64, u8))


def bits() -> Iterator[Case]:
    for name in ("And", "Or", "Xor"):
        yield from node(name, [BLOCK, BLOCK], types=(bool,))
        yield from node(f"Bitwise{name}", [BLOCK, BLOCK], types=(i32, u64))
    for direction in ("LEFT", "RIGHT"):
        name = f"BitShift-{direction.lower()}"
        yield from node(name, [BLOCK], [number(3)], types=(u8, u32, u64), direction=direction)


def casts() -> Iterator[Case]:
    yield from node("Cast-to-float", [BLOCK], types=(f16, f64, i32, i64, u8, u32, bool), to=TensorProto.FLOAT)
    yield from node("Cast-to-float16", [BLOCK], types=(f32, f64, i64, u8, bool), to=TensorProto.FLOAT16)
    yield from node("Cast-to-int64", [BLOCK], types=(f32, f16, i32, u64, bool), to=TensorProto.INT64)
    for name in ("BOOL", "INT32", "UINT8", "DOUBLE"):
        yield from node(f"Cast-to-{name.lower()}", [BLOCK], types=(f32, f16), to=TensorProto.DataType.Value(name))
    yield from node("CastLike", [BLOCK, typed(f16, 1)])
    yield from node("BitCast", [BLOCK], opset=26, to=TensorProto.INT32)


def cases() -> list[Case]:
    return [*functions(), *activations(), *arithmetic(), *bits(), *casts()]
