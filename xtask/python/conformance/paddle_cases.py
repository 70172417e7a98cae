"""Small Paddle programs, which between them use the importer's operations and their attributes.

Left out are those that Paddle 3.3 does not save from Python on a CPU: `feed`, `full_`, `rms_norm` and
`sync_batch_norm_`.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as functional
from numpy.typing import NDArray
from paddle import nn

random = np.random.default_rng(0)


@dataclass
class Input:
    array: NDArray[Any]
    declared: list[int | None]


@dataclass
class Case:
    name: str
    # A function of tensors, or a `partial` of a layer's class.
    program: Callable[..., Any]
    inputs: tuple[Input, ...]
    # Whether it is refused or fails, and a part of the error.
    refusal: str | None = None
    # Whether the results to match are the layer's own, because Paddle Inference never ends its loop.
    eager: bool = False


def case(name: object, program: Callable[..., Any], *inputs: Input, **options: Any) -> Case:
    return Case(str(name).replace(" ", ""), program, inputs, **options)


def layer(kind: Any, *arguments: object, **options: object) -> Callable[..., Case]:
    words = [*map(str, arguments), *(f"{name}={value}" for name, value in options.items())]
    return partial(case, f"{kind.__name__}({','.join(words)})", partial(kind, *arguments, **options))


def call(function: Any, *arguments: object, **options: object) -> Callable[..., Case]:
    """A function of the inputs and then these arguments."""
    words = [*map(str, arguments), *(f"{name}={value}" for name, value in options.items())]
    return partial(case, f"{function.__name__}({','.join(words)})", lambda *xs: function(*xs, *arguments, **options))


def floats(*shape: int, low: float = -3, high: float = 3, dtype: str = "float32") -> Input:
    """A negative size is declared as unknown."""
    array = np.asarray(random.uniform(low, high, [abs(size) for size in shape])).astype(dtype)
    return Input(array, [size if size >= 0 else None for size in shape])


def ints(*shape: int, low: int = -9, high: int = 9, dtype: str = "int64") -> Input:
    made = floats(*shape, low=low, high=high)
    return Input(np.asarray(np.floor(made.array)).astype(dtype), made.declared)


def flags(*shape: int) -> Input:
    return ints(*shape, low=0, high=2, dtype="bool")


def given(values: object, dtype: str = "int64") -> Input:
    array = np.array(values, dtype)
    return Input(array, list(array.shape))


def each(**choices: list[Any]) -> Iterator[dict[str, Any]]:
    return (dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values()))


def elementwise() -> Iterator[Case]:
    def all_of(names: str, *inputs: Input) -> Case:
        functions = [getattr(paddle, name) for name in names.split()]
        name = f"{names.split()[0]}-and-others-{inputs[0].array.dtype}"
        return case(name, lambda *xs: [function(*xs) for function in functions], *inputs)

    yield all_of("abs asinh atan ceil cos cosh erf exp expm1 floor neg sign sin sinh square tanh trunc", floats(-3, 7))
    yield all_of("acos asin atanh log1p tan", floats(-9, low=-0.9, high=0.9))
    yield all_of("acosh log log2 log10 reciprocal rsqrt sqrt", floats(-9, low=1.1))
    yield all_of("abs sign square bitwise_not floor ceil", ints(-9))
    yield all_of("sin sqrt", ints(-9, low=1))
    special = given([0.5, 1.5, 2.5, -0.5, -2.5, 0, np.inf, -np.inf, np.nan], "float32")
    yield all_of("isnan isinf isfinite logical_not round sign", special)
    yield all_of("fmax fmin maximum minimum", special, given([np.nan, *range(8)], "float32"))
    comparisons = "equal not_equal less_than less_equal greater_than greater_equal logical_and logical_or logical_xor"
    for dtype in ("float32", "float64", "int32", "int64"):
        divisors = given([2, -3, 5, -7], dtype)
        yield all_of("add subtract multiply divide floor_divide remainder maximum", ints(-5, 4, dtype=dtype), divisors)
        yield all_of(comparisons, ints(-5, 1, low=-1, high=2, dtype=dtype), ints(4, low=-1, high=2, dtype=dtype))
    yield all_of("bitwise_and bitwise_or bitwise_xor", ints(-5, 4), ints(4))
    yield all_of("logical_and logical_or logical_xor bitwise_and equal add multiply", flags(-5, 4), flags(4))
    yield case("pow", lambda x, y: [x**y, x**2, x**0.5, x**-1.5, 2**y], floats(-5, low=0.1), floats(5))
    yield case("numbers", lambda x, n: [x * 2 + 1, 1 - x, x / 3, n * 3 - 1, n / 2, n // 2], floats(5), ints(5))
    yield case("scalars", lambda x, y: [x * y.sum(), y.sum() + 1], floats(-2, 3), floats(2))
    for options in each(bias=[0.0, 1.5], bias_after_scale=[True, False]):
        yield call(paddle.scale, 2.5, **options)(floats(-2, 3))
        yield call(paddle.scale, 2.5, **options)(ints(-2, 3))
    yield call(paddle.scale)(floats(-2, 3), floats(1))
    yield case("clip", lambda x, n: [x.clip(-1, 2), x.clip(min=0), n.clip(-2, 3), n.clip(max=1)], floats(9), ints(9))
    yield call(paddle.clip)(floats(9), given([-1], "float32"), given([1], "float32"))
    kinds = ["bool", "int8", "int32", "int64", "uint8", "float64"]
    yield case("cast", lambda x: [*(x.astype(kind) for kind in kinds)], floats(-9, low=0))
    yield case("half", lambda x: [x.astype(kind).astype("float32") for kind in ("float16",)], floats(-9))
    yield call(paddle.where)(flags(-2, 3), floats(-2, 3), floats(3))
    yield case("masked_fill", lambda x, mask: x.masked_fill(mask, -float("inf")), floats(-2, 3), flags(3))
    yield case("add_n", lambda x, y: paddle.add_n([x, y, x]), floats(-2, 3), floats(-2, 3))
    yield call(paddle.lerp)(floats(-2, 3), floats(3), floats(1))
    yield case("increment", lambda n: paddle.increment(n * 2, 2.0), ints(1))


def activations() -> Iterator[Case]:
    x = floats(-2, 4, 3, 5, low=-8, high=8)
    plain = "ReLU ReLU6 LeakyReLU ELU SELU CELU GELU Silu Swish Mish Hardswish Hardsigmoid Hardtanh Hardshrink"
    for name in f"{plain} Softshrink Softsign Softplus Tanhshrink ThresholdedReLU LogSigmoid Sigmoid RReLU".split():
        yield layer(getattr(nn, name))(x)
    yield from (layer(nn.LeakyReLU, 0.3)(x), layer(nn.ELU, 0.4)(x), layer(nn.SELU, 1.2, 0.7)(x), layer(nn.CELU, 0.6)(x))
    yield from (layer(nn.GELU, True)(x), layer(nn.Hardtanh, -2.0, 3.0)(x), layer(nn.Softplus, 0.5, 1.0)(x))
    yield from (
        layer(nn.ThresholdedReLU, 0.5, 2.0)(x),
        call(functional.hardsigmoid, 0.2, 0.4)(x),
        call(paddle.stanh)(x),
    )
    yield from (layer(nn.PReLU)(x), layer(nn.PReLU, 4)(x), layer(nn.PReLU, 5, data_format="NHWC")(x))
    yield from (layer(nn.Maxout, 2)(x), layer(nn.Maxout, 5, -1)(x), layer(nn.GLU, 1)(x))
    for axis in (-1, 1):
        yield from (layer(nn.Softmax, axis)(x), layer(nn.LogSoftmax, axis)(x))
    yield from (layer(nn.Dropout, 0.3)(x), layer(nn.Dropout, 0.3, mode="downscale_in_infer")(x))


def generators() -> Iterator[Case]:
    yield call(paddle._C_ops.full_batch_size_like, [2, -1, 3], paddle.int64, 7, 0, 1, paddle.CPUPlace())(floats(-4, 5))
    x = floats(-2, -3)
    yield case("full", lambda x: [x + paddle.full([2, 3], 1.5), paddle.full([], -7, "int64"), paddle.ones([0, 2])], x)
    yield case(
        "full-shape", lambda x, v: [paddle.full([paddle.shape(x)[1], 2], v), paddle.ones(paddle.shape(x))], x, floats(1)
    )
    yield case(
        "like", lambda x: [paddle.zeros_like(x), paddle.full_like(x, 3, "int32"), paddle.ones_like(x, "bool")], x
    )
    yield case("empty", lambda x: [paddle.shape(paddle.empty([2, 5])), paddle.shape(paddle.empty_like(x))], x)
    yield case("arange", lambda x: [paddle.arange(paddle.shape(x)[1]), paddle.arange(5, -1, -1.5, "float32")], x)
    yield case("linspace", lambda x: [-x, paddle.linspace(-1, 2, 7), paddle.linspace(4, 9, 1), paddle.eye(3, 4)], x)
    yield case("literal", lambda x: [x + paddle.to_tensor([1.5, 2, -3]), paddle.assign(np.arange(6).reshape(2, 3))], x)
    yield case("literal-flags", lambda x: paddle.where(paddle.to_tensor([True, False, True]), x, -x), x)

    def statistics(x: Any) -> list[Any]:
        drawn = [paddle.uniform([400, 400], min=2, max=4), paddle.normal(3, 2, [400, 400])]
        return [-x, *((figure * 5).round() for values in drawn for figure in (values.mean(), values.std()))]

    yield case("random", statistics, x)


def layout() -> Iterator[Case]:
    x, image = floats(-2, 6, -4), floats(-2, 8, -4, -6)
    yield case("reshape", lambda x: [x.reshape([0, -1]), x.reshape([-1, paddle.shape(x)[2], 2]), x.numel()], x)
    yield call(paddle.reshape)(x, given([4, 12], "int32"))
    yield case(
        "flatten", lambda x: [x.flatten(), x.flatten(1), x.flatten(0, -2), x.flatten(1, 1), x.sum().flatten()], x
    )
    yield case("squeeze", lambda x: [x.squeeze(), x.squeeze([0, 1]), x.squeeze(-1), x.squeeze(1)], floats(1, 3, 1))
    yield case("squeeze-unknown", lambda x: [x.squeeze(0), x.squeeze([0, 2])], floats(-1, -3, 1))
    yield case(
        "unsqueeze", lambda x: [x.unsqueeze(-1), x.unsqueeze([0, 2]), x.unsqueeze([2, 0]), x.unsqueeze([-1, -1])], x
    )
    yield case("transpose", lambda x: [x.transpose([2, 0, 1]), x.transpose([-1, 1, 0]), x.T], x)
    yield case("join", lambda x: [paddle.concat([x, x * 2], -1), paddle.stack([x, -x], 1), paddle.stack([x], -1)], x)
    yield case("split", lambda x: [*x.split(3, 1), *x.split([1, -1, 2], 1), *x.split([-1, 1], -1), *x.chunk(2)], x)
    yield case("unbind", lambda x: [*x.unbind(1), *paddle.unstack(x, -2)], x)
    yield case(
        "slice", lambda x: [x[1], x[-1], x[:, 1:-1], x[..., -1], x[0, -2:, 1], x[:, 9:], x[:, None], x[1, 2, 3]], x
    )
    yield case("stride", lambda x: [x[:, ::2], x[:, ::-1], x[1, 4:0:-2], x[-1, :, ::3], x[:, -2::-3], x[:, 4:-1:-1]], x)
    yield case("slice-at", lambda x, i: [x[i], x[:, i], x[:, :i], x[:, i : i + 3, ::2], x[:, i - 2]], x, given(1))
    yield case(
        "expand", lambda x, y: [x.expand([2, -1, 4]), x.expand_as(y), x.expand(paddle.shape(y))], floats(-6, 1), x
    )
    yield case("tile", lambda x: [x.tile([2]), x.tile([1, 2, 1]), x.tile([2, 1, 1, 2])], x)
    yield case("flip", lambda x: [x.flip([0, -1]), x.roll(2, 1), x.roll([-1, 5], [1, 2]), x.roll(3)], x)
    yield case("repeat", lambda x: [x.repeat_interleave(2, 1), x.repeat_interleave(3)], x)
    yield call(paddle.meshgrid)(floats(-2), floats(3), floats(-4))
    yield case("broadcast", lambda x, y: paddle.broadcast_tensors([x, y]), x, floats(6, 1))
    yield call(functional.pad, [1, 0, 0, 2, 3, 1], value=1.5)(x)
    for mode in ("constant", "reflect", "replicate", "circular"):
        yield from (layer(nn.Pad2D, [1, 2, 0, 3], mode, 0.5, form)(image) for form in ("NCHW", "NHWC"))
    yield from (layer(nn.Pad1D, [1, 2])(x), layer(nn.Pad3D, [1, 2, 0, 1, 2, 0])(floats(1, 2, -3, 4, 5)))
    for form, images in (("NCHW", floats(-2, 8, 4, 6)), ("NHWC", floats(-2, 4, 6, 8))):
        yield from (layer(kind, 2, form)(images) for kind in (nn.PixelShuffle, nn.PixelUnshuffle, nn.ChannelShuffle))
    yield layer(nn.Unfold, [2, 3], strides=[1, 2], paddings=[1, 0, 2, 1], dilations=[2, 1])(image)


class Assignments(nn.Layer):  # type: ignore[misc]
    def forward(self, x: Any, y: Any, i: Any) -> list[Any]:
        a, b, c = x + 0, x * 2, x * 3
        a[1] = 7
        a[:, 1:3, ::2] = y[0]
        b[:, i] = y
        b[-1, ::-2] = paddle.to_tensor([1.0, 2.0, 3.0])
        c[None, 2:, -1] = y
        c[c > 1] = 0
        return [a, b, c]


def indexing() -> Iterator[Case]:
    x, rows = floats(-5, 4, 3), given([3, 0, 2])
    for options in each(padding_idx=[None, 2]):
        yield layer(nn.Embedding, 5, 3, **options)(ints(-2, -9, low=0, high=5))
    yield from (
        call(paddle.gather, axis=1)(x, rows),
        call(paddle.gather)(x, given(2)),
        call(paddle.gather)(x, given([[1], [0]])),
    )
    yield from (call(paddle.index_select, axis=-2)(x, rows), call(paddle.gather_nd)(x, given([[4, 1], [0, 3]])))
    yield call(paddle.index_sample)(floats(-2, 4), given([[3, 0, 0], [1, 2, 1]]))
    yield from (
        call(paddle.take_along_axis, 1)(floats(5, 4, 3), ints(*shape, low=0, high=4))
        for shape in ([5, 2, 3], [1, 2, 1])
    )
    for reduce in ("assign", "add", "mul"):
        yield call(paddle.put_along_axis, 1, reduce)(floats(2, 4), given([[3, 0], [1, 2]]), floats(2, 2))
    yield from (call(paddle.scatter, overwrite=one)(x, given([3, 0, 3]), floats(3, 4, 3)) for one in (True, False))
    yield call(paddle.scatter_nd_add)(x, given([[4, 1], [4, 1], [0, 0]]), floats(3, 3))
    yield case("pick", lambda x, rows: [x[rows], x[:, rows], x[rows, rows], x[x > 0], paddle.nonzero(x > 1)], x, rows)
    yield call(paddle.masked_select)(x, flags(-5, 4, 3))
    yield case("triangles", lambda x: [x.tril(), x.triu(1), x.tril(-1)], x)
    yield from (call(functional.one_hot, 5)(rows), call(functional.sequence_mask)(rows))
    yield call(functional.sequence_mask, 6, "float32")(rows)

    yield layer(Assignments)(x, floats(3), given(2))
    yield case("index_put", lambda x, i, y: paddle.index_put(x, (i, i), y, True), x, given([1, 1, 3]), floats(3))


def products() -> Iterator[Case]:
    for options in each(transpose_x=[False, True], transpose_y=[False, True]):
        for shapes in ([(-2, 3, 3), (3, 3)], [(3,), (-2, 3, 3)], [(3, 3), (3,)]):
            yield call(paddle.matmul, **options)(*(floats(*shape) for shape in shapes))
    yield from (call(paddle.bmm)(floats(-2, 3, 4), floats(-2, 4, 5)), call(paddle.dot)(floats(-2, 4), floats(-2, 4)))
    yield call(paddle.addmm, beta=0.5, alpha=2.0)(floats(1, 5), floats(-3, 4), floats(4, 5))
    yield from (layer(nn.Linear, 4, 5, bias_attr=bias)(floats(-2, -3, 4)) for bias in (None, False))
    for transposed in (False, True):
        yield call(paddle._C_ops.linear_v2, transposed)(floats(-2, 3, 4), floats(4, 4), floats(4))
    yield layer(nn.Bilinear, 3, 4, 5)(floats(-2, 3), floats(-2, 4))
    yield case("einsum", lambda a, b: paddle.einsum("bik,bjk->bji", a, b), floats(-2, 3, 4), floats(-2, 5, 4))


def reductions() -> Iterator[Case]:
    x = floats(-2, 3, -4)
    functions = [
        paddle.sum,
        paddle.mean,
        paddle.max,
        paddle.min,
        paddle.prod,
        paddle.amax,
        paddle.amin,
        paddle.logsumexp,
    ]
    for options in each(axis=[None, -1, [0, 2]], keepdim=[False, True]):
        yield case(f"reduce{options}", lambda x, options=options: [one(x, **options) for one in functions], x)
        yield from (call(function, **options)(flags(-2, 3, -4)) for function in (paddle.all, paddle.any, paddle.sum))
    yield case("sums", lambda n: [n.sum(1), n.sum(dtype="float32"), n.max(), n.cumsum(0)], ints(-2, 3, dtype="int32"))
    yield case("spread", lambda x: [x.var(1), x.std(), paddle.linalg.norm(x, "fro", [1, 2])], x)
    for options in each(axis=[None, 1], keepdim=[False, True]):
        yield from (call(paddle.argmax, **options)(x), call(paddle.argmin, dtype="int32", **options)(x))
    yield case("running", lambda x: [x.cumsum(), x.cumsum(-1), x.cumprod(1)], x)
    yield from (call(paddle.topk, 2, **options)(x) for options in each(axis=[None, 1], largest=[True, False]))
    yield case("sort", lambda x: [x.sort(1), x.argsort(descending=True)], x)
    for p in (0, 1, 2, 2.5, float("inf"), -float("inf")):
        yield call(paddle.linalg.vector_norm, p, 1)(x)
    yield call(paddle.linalg.vector_norm, keepdim=True)(x)


def normalisations() -> Iterator[Case]:
    line, image, volume, last = floats(-2, 4, -5), floats(-2, 4, -3, -5), floats(-2, 4, 2, 3, 5), floats(-2, 3, 5, 4)
    yield from (
        layer(nn.BatchNorm1D, 4)(floats(-3, 4)),
        layer(nn.BatchNorm1D, 4)(line),
        layer(nn.BatchNorm3D, 4)(volume),
    )
    yield from (layer(nn.BatchNorm, 4, "relu")(image), layer(nn.BatchNorm2D, 4, data_format="NHWC", epsilon=0.1)(last))
    yield layer(nn.BatchNorm2D, 4, use_global_stats=False)(image)
    yield from (layer(nn.InstanceNorm1D, 4)(line), layer(nn.InstanceNorm3D, 4, 0.1)(volume))
    yield from (layer(nn.GroupNorm, 2, 4, 0.1, data_format="NHWC")(last), layer(nn.GroupNorm, 2, 16)(floats(-3, 16)))
    yield layer(nn.LayerNorm, [5, 4], 0.001)(last)
    for options in ({}, {"weight_attr": False, "bias_attr": False}):
        yield from (layer(kind, 4, **options)(image) for kind in (nn.BatchNorm2D, nn.InstanceNorm2D))
        yield from (layer(nn.GroupNorm, 2, 4, **options)(image), layer(nn.LayerNorm, 4, **options)(last))
    yield from (layer(nn.LocalResponseNorm, 3, 0.5)(floats(2, 4, 3, 5)), call(functional.normalize)(image))
    yield from (layer(nn.SpectralNorm, [2, 4, 3], dim, 2)(floats(2, 4, 3)) for dim in (0, 1))
    yield layer(nn.CosineSimilarity)(line, floats(-2, 4, -5))


def windows() -> Iterator[Case]:
    line, image, volume = floats(-2, 4, -11), floats(-2, 4, -9, -10), floats(-1, 4, -5, -6, -7)
    last = floats(-2, -9, -10, 4)
    for options in each(padding=[1, [1, 0, 2, 1], "SAME", "VALID"], stride=[1, [2, 3]]):
        yield from (layer(kind, 4, 6, [3, 2], **options)(image) for kind in (nn.Conv2D, nn.Conv2DTranspose))
        yield from (layer(kind, [3, 4], **options)(image) for kind in (nn.MaxPool2D, nn.AvgPool2D))
        yield layer(nn.AvgPool2D, [3, 4], exclusive=False, **options)(image)
    for kind in (nn.Conv2D, nn.Conv2DTranspose):
        yield from (layer(kind, 4, 8, 3, groups=groups, dilation=2)(image) for groups in (2, 4))
        yield from (layer(kind, 4, 4, 3, groups=4)(image), layer(kind, 4, 6, 3, padding="SAME", dilation=2)(image))
        yield layer(kind, 4, 6, 3, 2, 1, data_format="NHWC", bias_attr=False)(last)
    yield from (layer(kind, 4, 6, 3, 2, 1)(line) for kind in (nn.Conv1D, nn.Conv1DTranspose))
    yield from (layer(kind, 4, 6, 3, 2, 1)(volume) for kind in (nn.Conv3D, nn.Conv3DTranspose))
    yield layer(nn.Conv2D, 4, 6, 3, padding=1, padding_mode="reflect")(image)
    yield layer(nn.Conv2DTranspose, 4, 6, 3, 2, 1, [1, 0])(image)
    yield call(functional.conv2d_transpose, stride=2, padding=1, output_size=[18, 19])(image, floats(4, 2, 3, 3))
    for ceil, (size, stride, padding) in itertools.product([True, False], [(3, 2, 0), (3, 2, 1), (2, 2, 1), (4, 3, 1)]):
        yield layer(nn.MaxPool2D, size, stride, padding, ceil_mode=ceil)(image)
        yield layer(nn.AvgPool2D, size, stride, padding, ceil, False)(image)
    yield from (layer(nn.AvgPool2D, 3, 2, 1, True)(image), layer(nn.AvgPool2D, 2, divisor_override=3)(image))
    yield from (layer(kind, 3, 2, 1, data_format="NHWC")(last) for kind in (nn.MaxPool2D, nn.AvgPool2D))
    # Windows that are longer than their padded input.
    for short, ceil in itertools.product((floats(1, 4, 2, 8), floats(1, 4, -2, -8)), (False, True)):
        yield layer(nn.MaxPool2D, [3, 2], [3, 2], ceil_mode=ceil)(short)
        yield from (layer(nn.AvgPool2D, [4, 2], [3, 2], pads, ceil, False)(short) for pads in (0, [1, 0, 0, 0]))
    yield layer(nn.Conv2D, 4, 6, 3, 2)(floats(1, 4, -2, -8))
    yield from (layer(kind, 3, 2, 1)(line) for kind in (nn.MaxPool1D, nn.AvgPool1D))
    yield from (layer(kind, 3, 2, 1)(volume) for kind in (nn.MaxPool3D, nn.AvgPool3D))
    for size, stride in ((2, 1), (3, 2), (4, 4)):
        yield layer(nn.MaxPool2D, size, stride, "SAME", ceil_mode=True)(image)
        yield layer(nn.AvgPool2D, size, stride, "SAME", True, False)(image)
    for ceil in (False, True):
        yield layer(nn.MaxPool2D, 3, 2, 1, True, ceil)(image)
        yield layer(nn.LPPool2D, 2.0, 3, 2, 1, ceil)(image)
    yield from (layer(nn.MaxPool3D, 2, return_mask=True)(volume), layer(nn.LPPool1D, 3.0, 2)(floats(2, 4, 9, low=0)))
    yield case(
        "unpool",
        lambda x: functional.max_unpool2d(*functional.max_pool2d(x, 2, return_mask=True), 2),
        floats(2, 3, 4, 6),
    )
    yield case(
        "unpool3d",
        lambda x: functional.max_unpool3d(*functional.max_pool3d(x, 2, return_mask=True), 2),
        floats(2, 3, 4, 2, 6),
    )
    for options in each(kernel_size=[None, 3], random_u=[0.3, 0.9]):
        yield layer(nn.FractionalMaxPool2D, [4, 3], return_mask=True, **options)(image)
        yield layer(nn.FractionalMaxPool3D, [2, 4, 3], **options)(volume)
    for images in (image, floats(2, 4, 9, 10)):
        for counts in (1, [3, 5], [4, 7], [1, 4], [12, 10]):
            yield from (layer(nn.AdaptiveAvgPool2D, counts)(images), layer(nn.AdaptiveMaxPool2D, counts)(images))
        yield layer(nn.AdaptiveMaxPool2D, [4, 3], True)(images)
    yield from (layer(nn.AdaptiveAvgPool2D, size, "NHWC")(last) for size in (1, [2, 3]))
    yield from (layer(kind, 4)(line) for kind in (nn.AdaptiveAvgPool1D, nn.AdaptiveMaxPool1D))
    yield from (layer(kind, [2, 3, 4])(volume) for kind in (nn.AdaptiveAvgPool3D, nn.AdaptiveMaxPool3D))


def interpolations() -> Iterator[Case]:
    image = floats(-2, 3, -6, -7)
    targets: list[dict[str, Any]] = [{"size": size} for size in ([9, 20], [4, 1], [6, 7])]
    targets += [{"scale_factor": scale} for scale in (2, [1.7, 0.6], 0.25, 1.1, [1.1, 3])]
    forms: list[dict[str, Any]] = [{"mode": "nearest"}, {"mode": "bilinear", "align_mode": 1}]
    forms += each(mode=["bilinear", "bicubic"], align_corners=[False, True])
    for form in forms:
        yield case(
            f"interpolate{form}",
            lambda x, form=form: [functional.interpolate(x, **form, **one) for one in targets],
            image,
        )
        yield layer(nn.Upsample, [5, 4], data_format="NHWC", **form)(image)
    for options in each(align_corners=[False, True], align_mode=[0, 1]):
        yield layer(nn.Upsample, [11], mode="linear", data_format="NCW", **options)(floats(-2, 3, -7))
        yield layer(nn.Upsample, None, 1.5, "trilinear", data_format="NCDHW", **options)(floats(1, 2, -3, 4, 5))
    yield layer(nn.Upsample, [4, 7, 3], data_format="NCDHW")(floats(1, 2, -3, 4, 5))
    yield from (layer(nn.UpsamplingBilinear2D, None, 2)(image), layer(nn.Upsample, [3, 2], mode="area")(image))
    for mode in ("bilinear", "bicubic"):
        for target in targets:
            yield call(functional.interpolate, mode=mode, antialias=True, **target)(image)
    yield call(functional.interpolate, mode="bilinear")(image, given([8, 5], "int32"))
    yield case("size-of", lambda x: functional.interpolate(x, [paddle.shape(x)[3] * 2, 5]), image)
    yield case("scale-of", lambda x, s: functional.interpolate(x, scale_factor=s), image, given([2, 1.5], "float32"))
    sizes = [[size, 3 * size + 1] for size in range(2, 40)]
    yield case("nearest-sizes", lambda x: [functional.interpolate(x, size) for size in sizes], floats(1, 1, -26, -14))
    for options in each(
        mode=["bilinear", "nearest"], padding_mode=["zeros", "border", "reflection"], align_corners=[False, True]
    ):
        yield call(functional.grid_sample, **options)(image, floats(-2, 4, 5, 2, low=-1.5, high=1.5))
    yield from (call(functional.affine_grid, [2, 3, 4, 5], corners)(floats(2, 2, 3)) for corners in (False, True))


class Wrapped(nn.Layer):  # type: ignore[misc]
    """Recurrent layers as their callers use them: over cells, or with first states and lengths."""

    def __init__(self, kind: str, **options: Any) -> None:
        super().__init__()
        if kind.startswith("Bi"):
            self.inner = nn.BiRNN(getattr(nn, kind[2:])(3, 4), getattr(nn, kind[2:])(3, 4), **options)
        elif kind.endswith("Cell"):
            self.inner = nn.RNN(getattr(nn, kind)(3, 4), **options)
        else:
            self.inner = getattr(nn, kind)(3, 4, 2, "bidirect", **options)
        self.pairs = kind == "LSTM"

    def forward(self, x: Any, lengths: Any = None, state: Any = None) -> Any:
        return self.inner(x, (state, -state) if self.pairs else state, lengths)


def sequences() -> Iterator[Case]:
    x, lengths = floats(-2, -5, 3), given([3, 5])
    for kind in (nn.SimpleRNN, nn.GRU, nn.LSTM):
        yield from (layer(kind, 3, 4)(x), layer(kind, 3, 4, 2, "bidirect", True, 0.5)(x))
        yield layer(Wrapped, kind.__name__)(floats(2, -5, 3), lengths, floats(4, 2, 4))
        cell = f"{kind.__name__}Cell"
        yield from (
            layer(getattr(nn, cell), 3, 4)(floats(-2, 3)),
            layer(Wrapped, cell, is_reverse=True)(x, lengths, eager=True),
        )
    yield from (layer(nn.SimpleRNN, 3, 4, activation="relu")(x), layer(nn.LSTM, 3, 4, proj_size=2)(x, eager=True))
    yield from (
        layer(Wrapped, "BiGRUCell")(x, eager=True),
        layer(nn.GRU, 3, 4, bias_ih_attr=False, bias_hh_attr=False)(x, refusal="biases"),
    )
    source, target = floats(-2, -5, 8), floats(-2, -3, 8)
    yield layer(nn.MultiHeadAttention, 8, 2, need_weights=True)(target, source, source, flags(-2, 1, 1, -5))
    yield layer(nn.TransformerEncoderLayer, 8, 2, 16, activation="gelu", normalize_before=True)(source)
    yield layer(nn.Transformer, 8, 2, 2, 2, 16)(source, target, floats(-5, -5), floats(-3, -3))
    heads = [floats(2, 5, 2, 4) for _ in range(3)]
    yield from (call(functional.scaled_dot_product_attention, is_causal=causal)(*heads) for causal in (False, True))


class Branches(nn.Layer):  # type: ignore[misc]
    def forward(self, x: Any) -> Any:
        assert x.shape[0] > 0
        y = x + 1
        if x.sum() > 0:
            y[0] = 5
            z = paddle.concat([x, x]) if x.shape[0] > 1 else x
        else:
            z = -x
        return y, z


class Loops(nn.Layer):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.step = nn.Linear(3, 3)

    def forward(self, x: Any, n: Any) -> Any:
        grown, history = x, paddle.zeros([9, 3])
        for trip in range(n):
            x = paddle.tanh(self.step(x))
            history[trip] = x[0]
            grown = paddle.concat([grown, x])
            while x.abs().sum() < 20:
                x = x * 2
            if trip > 3:
                break
        return x, grown, history


class Lists(nn.Layer):  # type: ignore[misc]
    def forward(self, x: Any, n: Any) -> Any:
        items = [x]
        for trip in range(n):
            items.append(items[trip] * 2 + items[-1])
        last = items.pop()
        return paddle.stack(items, 1), paddle.concat(items, -1), last


def shared(x: Any) -> list[Any]:
    """Copies, and a value that shares its elements with another that then changes."""
    y = x * 2
    same, copy = y.detach(), paddle._C_ops.memcpy(y, 0)
    y = paddle._C_ops.scale_(y, 3.0, 1.0, True)
    return [
        paddle.tile(same, [2]),
        copy,
        y,
        paddle._C_ops.shape(x),
        paddle.shape(paddle._C_ops.empty_like(x, x.dtype, paddle.CPUPlace())),
    ]


class Asserted(nn.Layer):  # type: ignore[misc]
    """Paddle saves an assertion only inside a branch or a loop."""

    def forward(self, x: Any) -> Any:
        y = x - 1
        if x.abs().sum() > 0:
            assert x.sum() > 0
            y = x + 1
        return y


def control() -> Iterator[Case]:
    yield layer(Asserted)(floats(-2, 3, low=0))
    yield layer(Asserted)(floats(-2, 3, high=0), refusal="its condition is false")
    yield case("shared", shared, floats(-2, 3))
    yield from (layer(Branches)(floats(rows, 3, low=low, high=low + 2)) for rows in (-1, -2) for low in (-2, 0))
    yield from (layer(Loops)(floats(-2, 3), given(trips)) for trips in (0, 2, 8))
    yield layer(Lists)(floats(-2, 3), given(3))


def multiclass_nms(boxes: Any, scores: Any, counts: Any = None, **options: Any) -> Any:
    """Paddle has no public function for it. PaddleDetection calls the operation in this way."""
    limits = {
        "floor": 0.3,
        "candidates": -1,
        "most": -1,
        "overlap": 0.3,
        "normalized": True,
        "eta": 1.0,
        "background": -1,
    }
    return paddle._C_ops.multiclass_nms3(boxes, scores, counts, *(limits | options).values())


def boxes(made: Input, least: float = -0.5) -> Input:
    """Makes the last two of each four numbers a greatest corner. `least` is added to each size."""
    made.array[..., 2:] = made.array[..., :2] + made.array[..., 2:] / 2 + least
    return made


def counts(*values: int) -> Input:
    return Input(np.array(values, "int32"), [None])


def detection() -> Iterator[Case]:
    smooth = boxes(floats(-2, -90, 4, low=0, high=12)), floats(-2, 4, -90, low=0, high=1)
    # On a coarse grid, scores tie, and boxes touch, repeat and lack area.
    coarse = boxes(ints(2, 90, 4, low=0, high=6, dtype="float32")), ints(2, 4, 90, low=0, high=9, dtype="float32")
    for options in each(normalized=[False, True], most=[-1, 0, 25], candidates=[-1, 20]):
        yield call(multiclass_nms, **options, background=1)(*smooth)
        yield call(multiclass_nms, **options, overlap=0.7, eta=0.9)(*coarse)
    yield call(multiclass_nms, floor=2.0)(*smooth)
    yield call(multiclass_nms)(floats(1, 5, 8), floats(1, 2, 5), refusal="polygons")
    for options in each(use_gaussian=[False, True], normalized=[False, True], keep_top_k=[-1, 25]):
        limits = {"nms_top_k": 40, "background_label": options["keep_top_k"] % 3 - 1, "return_index": True}
        yield call(paddle.vision.ops.matrix_nms, 0.2, 0.3, **options, **limits)(*smooth)
    yield call(paddle.vision.ops.matrix_nms, 0.2, 2.0, -1, -1, return_index=True)(*smooth)
    sizes = given([[96, 160], [50, 41]], "int32")
    for options in each(clip_bbox=[False, True], scale_x_y=[1.0, 1.2], iou_aware=[False, True]):
        head = floats(-2, 2 * (8 + options["iou_aware"]), -3, -5)
        yield call(paddle.vision.ops.yolo_box, [10, 13, 33, 23], 3, 0.3, 32, **options, iou_aware_factor=0.4)(
            head, sizes
        )


def priors() -> Iterator[Case]:
    ops = paddle.vision.ops
    maps = floats(-2, 1, -3, -5), floats(-2, 3, -30, -40)
    for options in each(flip=[False, True], min_max_aspect_ratios_order=[False, True]):
        yield call(ops.prior_box, [4.0, 9.0], [8.0, 20.0], [2.0, 1.0, 0.5, 3.0], **options)(*maps)
    yield call(ops.prior_box, [12.0], clip=True, steps=[7.0, 9.0], offset=0.25)(*maps)
    yield call(ops.prior_box, [12.0], steps=[7.0, 0.0])(floats(1, 1, 3, 5), floats(1, 3, 30, 40))

    def box_coder(prior: Any, target: Any, variances: Any = (0.1, 0.2, 0.3, 0.4), **options: Any) -> Any:
        return ops.box_coder(prior, variances, target, **options)

    prior = boxes(floats(-5, 4, low=0, high=9), 1)
    for variances, options in itertools.product([(), (floats(-5, 4, low=0.1),)], each(box_normalized=[False, True])):
        yield call(box_coder, **options)(prior, boxes(floats(-3, 4, low=0, high=9)), *variances)
        decode = partial(call, box_coder, code_type="decode_center_size", **options)
        yield decode(axis=0)(prior, floats(-3, -5, 4), *variances)
        yield decode(axis=1)(prior, floats(-5, -3, 4), *variances)


def proposals(scores: Any, codes: Any, anchors: Any, **options: Any) -> Any:
    """For three images, of which the second is too small to hold a region."""
    sizes = paddle.to_tensor([[40.0, 30.0], [0.5, 0.5], [20.0, 50.0]])
    variances = anchors / 100 + 0.2
    return paddle.vision.ops.generate_proposals(
        scores, codes, sizes, anchors, variances, **options, return_rois_num=True
    )


class ProposalsInLoop(nn.Layer):  # type: ignore[misc]
    """The loop carries the counts, for which Paddle declares the wrong element type."""

    def forward(self, scores: Any, codes: Any, anchors: Any) -> Any:
        total = paddle.zeros([4])
        for trip in range(paddle.shape(scores)[2]):
            regions, _, _counts = proposals(scores, codes + paddle.cast(trip, "float32"), anchors)
            total += regions.sum(0)
        return total


def distribute(regions: Any, counts: Any, **options: Any) -> Any:
    return paddle.vision.ops.distribute_fpn_proposals(regions, 2, 5, 4, 16, rois_num=counts, **options)


def regions() -> Iterator[Case]:
    ops = paddle.vision.ops
    heads = floats(3, 3, -4, -5), floats(3, 12, -4, -5), boxes(floats(-4, -5, 3, 4, low=0, high=40), 1)
    heads[1].array[0, 2] = 30
    for options in each(pixel_offset=[False, True], pre_nms_top_n=[-1, 25], post_nms_top_n=[0, 6]):
        yield call(proposals, **options, min_size=3.0, nms_thresh=0.3)(*heads)
    yield call(proposals, nms_thresh=0.8, eta=0.9)(*heads)
    yield call(proposals, nms_thresh=0.0, post_nms_top_n=6)(*heads)
    yield layer(ProposalsInLoop)(*heads)

    spread = boxes(floats(-40, 4, low=0, high=90), -3)
    spread.array[:4] = [[0, 0, side, side] for side in (4, 8, 16, 32)]
    for pixel_offset in (False, True):
        yield call(distribute, pixel_offset=pixel_offset)(spread, counts(25, 15))
    yield call(distribute)(boxes(floats(-3, 4, low=0, high=4)), counts(1, 2))

    features, nine = floats(-4, 3, -9, -11), boxes(floats(-9, 4, low=-4, high=20), 3)
    for options in each(aligned=[False, True], sampling_ratio=[-1, 2], spatial_scale=[1.0, 0.4]):
        yield call(ops.roi_align, (2, 3), **options)(features, nine, counts(0, 5, 0, 4))
    yield call(ops.roi_align, 2)(features, Input(np.zeros((0, 4), "float32"), [None, 4]), counts(0, 0, 0, 0))
    yield call(ops.roi_align, 2)(features, nine, counts(1, 2, 3, 2), refusal="do not add up")

    smooth = boxes(floats(-70, 4, 4, low=0, high=12)), floats(-70, 4, low=0, high=1), counts(45, 0, 25)
    coarse = boxes(ints(70, 4, 4, low=0, high=6, dtype="float32")), ints(70, 4, low=0, high=9, dtype="float32")
    for options in each(normalized=[False, True], most=[-1, 0, 25], candidates=[-1, 20]):
        yield call(multiclass_nms, **options, background=1)(*smooth)
        yield call(multiclass_nms, **options, overlap=0.7, eta=0.9)(*coarse, counts(30, 40))
    yield call(multiclass_nms, floor=2.0)(*smooth)

    for threshold in (0.0, 0.3):
        yield call(ops.nms, threshold)(boxes(floats(-70, 4, low=0, high=12)))
        yield call(ops.nms, threshold)(boxes(ints(70, 4, low=0, high=6, dtype="float32")))
    yield case("nms-by-score", lambda x, scores: ops.nms(x, 0.3, scores), boxes(floats(-70, 4, low=0)), floats(-70))

    for options in each(groups=[1, 2], deformable_groups=[1, 2]):
        taps = 6 * options["deformable_groups"]
        conv = layer(ops.DeformConv2D, 4, 6, (2, 3), stride=(2, 1), padding=(1, 2), dilation=(1, 2), **options)
        inputs = floats(-2, 4, -7, -6), floats(-2, 2 * taps, -4, -6)
        yield conv(*inputs)
        yield conv(*inputs, floats(-2, taps, -4, -6))


def refusals() -> Iterator[Case]:
    yield case("lacks", lambda x: [paddle.lgamma(x), paddle.linalg.det(x)], floats(2, 2), refusal="det")
    yield call(paddle.round, 2)(floats(2), refusal="round with decimals = 2")
    yield layer(nn.FractionalMaxPool2D, 2)(floats(1, 1, 5, 5), refusal="random_u")


class Detector(nn.Layer):  # type: ignore[misc]
    """The kinds of layer that PaddleOCR's server detectors have and its mobile ones do not."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2D(3, 8, 3, 2, 1, bias_attr=False), nn.BatchNorm2D(8), nn.ReLU())
        self.even, self.pool = nn.Conv2D(8, 8, 2, padding="SAME"), nn.MaxPool2D(2, 1, "SAME", ceil_mode=True)
        self.down = nn.Sequential(nn.MaxPool2D(3, 2, 1), nn.Conv2D(16, 8, 9, padding=4))
        self.strips = nn.LayerList([nn.Conv2D(8, 8, (7, 1), padding=(3, 0)), nn.Conv2D(8, 8, (1, 7), padding=(0, 3))])
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2D(1), nn.Conv2D(8, 8, 1), nn.Sigmoid())
        self.up, self.last = nn.Conv2DTranspose(8, 1, 2, 2), nn.Conv2D(9, 1, 3, padding=1)

    def forward(self, x: Any) -> Any:
        x = self.stem(x)
        x = self.down(paddle.concat([self.pool(x), self.even(x)], 1))
        x += self.strips[0](x) + self.strips[1](x)
        x = x * self.gate(x)
        coarse = functional.sigmoid(self.up(x))
        fine = self.last(paddle.concat([coarse, functional.interpolate(x, scale_factor=2, align_mode=1)], 1))
        return 0.5 * (coarse + functional.sigmoid(fine))


def vision() -> Iterator[Case]:
    yield layer(Detector)(floats(-2, 3, -32, -48))
    names = "alexnet densenet121 googlenet inception_v3 mobilenet_v1 mobilenet_v2 mobilenet_v3_large resnet18"
    for name in f"{names} resnext50_32x4d shufflenet_v2_swish squeezenet1_0 squeezenet1_1 vgg11".split():
        yield layer(getattr(paddle.vision.models, name))(floats(-1, 3, 224, 224))
    yield layer(paddle.vision.models.LeNet)(floats(-2, 1, 28, 28))


FAMILIES = [
    elementwise,
    activations,
    generators,
    layout,
    indexing,
    products,
    reductions,
    normalisations,
    windows,
    interpolations,
    sequences,
    control,
    detection,
    priors,
    regions,
    refusals,
    vision,
]
