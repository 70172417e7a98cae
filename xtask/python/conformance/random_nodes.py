"""Ways to grow a random graph: each adds a node or a few, with random attributes. Many tries are unfit, and dropped."""

from collections.abc import Callable
from typing import Any

import numpy as np

from conformance.random_graph import ANY, FLOATS, INTEGERS, Graph, UnfitError, Value

Recipe = Callable[[Graph], object]
RECIPES: list[Recipe] = []
NUMBERS = FLOATS * 2 + INTEGERS
SOME_AXES, IMAGES = range(1, 6), range(3, 6)
EXTREME = 2**63 - 1


def recipe(weight: int = 1) -> Callable[[Recipe], None]:
    return lambda grow: RECIPES.extend([grow] * weight)


def one(g: Graph, *choices: Any) -> Any:
    return g.random.choice(choices)


def word(g: Graph, words: str) -> str:
    return g.random.choice(words.split())


def flag(g: Graph) -> Any:
    return one(g, None, 0, 1)


def signed(g: Graph, axis: int, rank: int) -> int:
    return axis - rank if g.opset >= 11 and g.random.random() < 0.4 else axis


def axis_of(g: Graph, x: Value) -> int:
    return signed(g, g.random.randrange(x.rank), x.rank)


def axes_of(g: Graph, rank: int, least: int = 1) -> list[int]:
    return [signed(g, axis, rank) for axis in g.random.sample(range(rank), g.random.randint(least, rank))]


def each(g: Graph, count: int, *choices: Any) -> list[Any]:
    return g.random.choices(choices, k=count)


def indices(g: Graph, shape: list[int], length: int) -> Any:
    if length == 0:
        raise UnfitError
    return g.numbers.integers(-length if g.opset >= 11 else 0, length, shape)


@recipe(8)
def unary(g: Graph) -> None:
    names = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish
        Identity IsInf IsNaN LeakyRelu Log Mish Neg Reciprocal Relu Relu Relu Round Selu Shrink Sigmoid Sigmoid Sign Sin
        Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu Not BitwiseNot"""
    op, options = word(g, names), {name: one(g, None, 0.3, 1.5) for name in ("alpha", "beta", "gamma", "lambd")}
    x = g.pick({"Not": ("bool",), "BitwiseNot": INTEGERS}.get(op, NUMBERS))
    g.add(op, x, approximate=one(g, None, "tanh"), detect_negative=flag(g), bias=one(g, None, 1.0), **options)


@recipe(10)
def binary(g: Graph) -> None:
    op = word(g, "Add Add Add Sub Sub Mul Mul Mul Min Max Equal Less Greater LessOrEqual GreaterOrEqual PRelu")
    x = g.pick(NUMBERS)
    g.add(op, *[x, g.beside(x)][:: 1 if op == "PRelu" else one(g, 1, -1)])


@recipe(2)
def quotient(g: Graph) -> None:
    x = g.pick(NUMBERS)
    divisor = g.beside(x, positive=True)
    if x.array.dtype.kind != "u":
        divisor.array = np.asarray(divisor.array * g.numbers.choice([-1, 1], divisor.shape), x.dtype)
    g.add(word(g, "Div Mod"), x, divisor, fmod=1 if x.dtype in FLOATS else flag(g))


@recipe()
def power(g: Graph) -> None:
    x = g.pick(NUMBERS)
    exponent = one(g, 0.5, -1, -0.5, 1.5, 2, 3, 0, 1) if x.dtype in FLOATS else one(g, 0, 1, 2, 3)
    g.add("Pow", x, g.given(np.array(exponent).astype(one(g, x.dtype, x.dtype, "float32", "int64"))))


@recipe()
def bits(g: Graph) -> None:
    op = word(g, "And Or Xor BitwiseAnd BitwiseOr BitwiseXor BitShift")
    x = g.pick(INTEGERS if op.startswith("Bit") else ("bool",))
    other = g.given(np.array(one(g, 0, 1, 5), x.dtype)) if op == "BitShift" else g.beside(x)
    g.add(op, x, other, direction=word(g, "LEFT RIGHT"))


@recipe()
def variadic(g: Graph) -> None:
    x = g.pick(NUMBERS)
    g.add(word(g, "Sum Mean Min Max"), x, *(g.beside(x) for _ in range(g.random.randrange(4))))


@recipe(2)
def where(g: Graph) -> None:
    x = g.pick()
    g.add("Where", g.beside(x, "bool"), *[x, g.beside(x)][:: one(g, 1, -1)])


@recipe(2)
def clip(g: Graph) -> None:
    x = g.pick(NUMBERS)
    low, high = (one(g, None, np.array(bound).astype(x.dtype)) for bound in (one(g, 0, 1), one(g, 0, 1, 6)))
    g.add("Clip", x, min=low, max=high)


@recipe(3)
def cast(g: Graph) -> None:
    x, to = g.pick(), g.random.choice([1, 1, 1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13])
    # ONNX leaves a float outside an integer type's range undefined.
    lowest = 0 if to in (2, 4, 12, 13) else -127
    if x.dtype in FLOATS and to not in (1, 9, 10, 11) and not np.all((x.array >= lowest) & (x.array <= 127)):
        raise UnfitError
    g.add("Cast", x, to=to)


@recipe(5)
def reduce(g: Graph) -> None:
    x, op = g.pick(), "Reduce" + word(g, "Sum Sum Mean Mean Max Min Prod L1 L2 LogSum LogSumExp SumSquare")
    if x.dtype not in FLOATS and op in ("ReduceLogSum", "ReduceLogSumExp", "ReduceProd", "ReduceL2"):
        raise UnfitError
    axes = one(g, None, axes_of(g, x.rank, 0), axes_of(g, x.rank, 0))
    g.add(op, x, axes=axes, keepdims=flag(g), noop_with_empty_axes=flag(g))


@recipe(4)
def along_an_axis(g: Graph) -> None:
    x, op = (
        g.pick(NUMBERS, SOME_AXES),
        word(g, "ArgMax ArgMin Softmax Softmax LogSoftmax Hardmax CumSum LpNormalization"),
    )
    options = {name: flag(g) for name in ("keepdims", "select_last_index", "exclusive", "reverse")}
    g.add(op, x, axis=np.array(axis_of(g, x)), p=one(g, 1, 2), **options)


@recipe()
def top(g: Graph) -> None:
    x = g.pick(NUMBERS, SOME_AXES)
    axis = axis_of(g, x)
    count = g.random.randint(0, x.shape[axis])
    g.add("TopK", x, outputs=2, axis=axis, k=count, K=[count], largest=flag(g))


@recipe(4)
def reshape(g: Graph) -> None:
    x = g.pick()
    shape = g.random.sample(x.shape, x.rank) if g.random.random() < 0.3 else x.shape
    at = g.random.randint(0, x.rank)
    shape[at : at + 2] = one(g, [-1], [int(np.prod(shape[at : at + 2]))], [-1, 2], [1, -1], [0, -1])
    g.add("Reshape", x, shape=shape, allowzero=flag(g))


@recipe()
def computed_shape(g: Graph) -> None:
    x = g.pick(ranks=SOME_AXES)
    shape = g.add("Shape", x, start=one(g, None, None, 1, -2, 9), end=one(g, None, None, -1, 2))
    sizes = g.add("Gather", shape, g.given(indices(g, [one(g, 1, 2)], shape.shape[0])))
    if g.random.random() < 0.5:
        g.add("Reshape", x, g.add("Concat", sizes, g.given([-1]), axis=0))
    else:
        g.add("Expand", g.fresh([1], "float32"), sizes)


@recipe(3)
def change_rank(g: Graph) -> None:
    x, added = g.pick(ranks=range(5)), one(g, 1, 2)
    ones = [signed(g, axis, x.rank) for axis, size in enumerate(x.shape) if size == 1 and g.random.random() < 0.7]
    match word(g, "Squeeze Unsqueeze Flatten"):
        case "Squeeze":
            g.add("Squeeze", x, axes=ones or None)
        case "Unsqueeze":
            g.add("Unsqueeze", x, axes=axes_of(g, x.rank + added, added)[:added])
        case _:
            g.add("Flatten", x, axis=g.random.randint(-x.rank if g.opset >= 11 else 0, x.rank))


@recipe(5)
def transpose(g: Graph) -> None:
    x = g.pick(ranks=SOME_AXES)
    g.add("Transpose", x, perm=g.random.sample(range(x.rank), x.rank) if g.random.random() < 0.9 else None)


@recipe(4)
def slice_(g: Graph) -> None:
    x = g.pick(ranks=SOME_AXES)
    axes, bounds = axes_of(g, x.rank), (0, 0, 1, 2, 5, -1, -2, -7, 99, EXTREME, -EXTREME - 1)
    starts, ends, steps = (
        each(g, len(axes), *bounds),
        each(g, len(axes), *bounds),
        each(g, len(axes), 1, 1, 2, 3, -1, -2),
    )
    taken = [range(x.shape[axis])[slice(*cut)] for axis, *cut in zip(axes, starts, ends, steps, strict=True)]
    if not all(taken) and not g.has_empties:
        starts, ends = [0 if step > 0 else -1 for step in steps], [99 * step for step in steps]
    g.add("Slice", x, starts=starts, ends=ends, axes=axes, steps=steps)


@recipe(3)
def concat(g: Graph) -> None:
    x = g.pick(ranks=SOME_AXES)
    axis, parts = axis_of(g, x), [x] * one(g, 1, 1, 2)
    for _ in range(g.random.randrange(3)):
        shape = x.shape
        shape[axis] = g.size()
        if shape[axis] == 0:
            shape = [size and one(g, size, g.size()) for size in shape]
        parts.insert(g.random.randint(0, len(parts)), g.fresh(shape, x.dtype))
    g.add("Concat", *parts, axis=axis)


@recipe(2)
def split(g: Graph) -> None:
    x, count = g.pick(ranks=SOME_AXES), one(g, 1, 2, 3)
    axis = axis_of(g, x)
    cuts = sorted(g.random.randint(0, x.shape[axis]) for _ in range(count - 1))
    sizes = one(g, None, np.diff([0, *cuts, x.shape[axis]]).tolist())
    g.add("Split", x, outputs=count, axis=axis, split=sizes, num_outputs=None if sizes else count)


@recipe(2)
def repeat(g: Graph) -> None:
    x = g.pick(ranks=range(5))
    shape = [g.size() if size == 1 else one(g, 1, size) for size in [1, *x.shape]][g.random.randint(0, x.rank + 1) :]
    g.add(word(g, "Expand Tile"), x, shape=shape, repeats=each(g, x.rank, 1, 1, 2, 3, min(g.size(), 1)))


@recipe(2)
def pad(g: Graph) -> None:
    x, mode = g.pick(ranks=SOME_AXES), word(g, "constant constant reflect edge" + " wrap" * (g.opset >= 19))
    axes = axes_of(g, x.rank) if g.opset >= 18 and g.random.random() < 0.5 else None
    pads = each(g, 2 * len(axes or x.shape), 0, 0, 0, 1, 2, -1 if mode == "constant" else 1)
    value = one(g, None, 1.0)
    g.add("Pad", x, pads=pads, mode=mode, axes=axes, value=value, constant_value=value and np.array(value, x.dtype))


@recipe(3)
def gather(g: Graph) -> None:
    x = g.pick(ranks=range(1, 5))
    axis, width = axis_of(g, x), word(g, "int64 int32")
    if g.random.random() < 0.6:
        op, shape = "Gather", [g.size() for _ in range(g.random.randrange(3))]
    else:
        op, shape = "GatherElements", [one(g, size, min(size, 2)) for size in x.shape]
        shape[axis] = g.size()
    g.add(op, x, g.given(indices(g, shape, x.shape[axis]).astype(width)), axis=axis)


@recipe()
def gather_nd(g: Graph) -> None:
    x = g.pick(ranks=SOME_AXES)
    batch = g.random.randrange(x.rank) if g.opset >= 12 else 0
    lengths, shape = (
        x.shape[batch : g.random.randint(batch + 1, x.rank)],
        x.shape[:batch] + each(g, one(g, 0, 1, 2), 1, 3),
    )
    g.add("GatherND", x, g.given(np.stack([indices(g, shape, length) for length in lengths], -1)), batch_dims=batch)


@recipe(2)
def scatter(g: Graph) -> None:
    x = g.pick(NUMBERS, SOME_AXES)
    reduction = word(g, "none" + " add mul" * (g.opset >= 16) + " min max" * (g.opset >= 18))
    axis = axis_of(g, x) if g.random.random() < 0.5 else None
    length = x.shape[axis or 0]
    count = g.random.randint(min(length, 1), length)
    # Without a reduction, the result for a repeated index is undefined.
    places = g.numbers.choice(length, count, replace=reduction != "none") - length * one(g, 0, 1)
    if axis is None:
        g.add("ScatterND", x, g.given(places[:, None]), g.fresh([count, *x.shape[1:]], x.dtype), reduction=reduction)
    else:
        spread = np.moveaxis(np.broadcast_to(places, [*np.delete(x.shape, axis), count]), -1, axis).copy()
        g.add(
            "ScatterElements", x, g.given(spread), g.fresh(list(spread.shape), x.dtype), axis=axis, reduction=reduction
        )


@recipe(2)
def sized_by_data(g: Graph) -> None:
    x = g.pick(ranks=SOME_AXES)
    axis = one(g, None, axis_of(g, x))
    match word(g, "NonZero Compress Unique Range"):
        case "Compress":
            length = x.array.size if axis is None else x.shape[axis]
            g.add("Compress", x, g.fresh([g.random.randint(0, length)], "bool"), axis=axis)
        case "Range":
            dtype = word(g, "float32 float64 int16 int32 int64")
            g.add("Range", g.fresh([], dtype), g.fresh([], dtype), g.given(np.array(one(g, 1, -1, 2, -3), dtype)))
        case op:
            g.add(op, x, outputs=4 if op == "Unique" else 1, axis=axis, sorted=flag(g))


@recipe(2)
def rearrange(g: Graph) -> None:
    op = word(g, "Trilu DepthToSpace SpaceToDepth EyeLike ReverseSequence")
    x = g.pick(ranks=range(4, 5) if "Space" in op else range(2, 3) if op == "EyeLike" else range(2, 5))
    batch = one(g, 0, 1)
    lengths = g.numbers.integers(0, x.shape[1 - batch] + 1, x.shape[batch])
    options = {"batch_axis": batch, "time_axis": 1 - batch, "sequence_lens": lengths, "mode": word(g, "DCR CRD")}
    g.add(op, x, k=np.array(one(g, 0, 1, -2, 40)), upper=flag(g), blocksize=one(g, 1, 2, 3), **options)


@recipe()
def one_hot(g: Graph) -> None:
    places = g.fresh([g.size() for _ in range(g.random.randrange(3))], "int64", positive=g.opset < 11)
    axis = g.random.randint(-places.rank - 1 if g.opset >= 11 else -1, places.rank)
    g.add("OneHot", places, g.given(one(g, 1, 4, 9)), g.fresh([2], g.random.choice(ANY)), axis=axis)


@recipe(6)
def matmul(g: Graph) -> None:
    x = g.pick((*FLOATS, "int32", "int64"), SOME_AXES)
    batch = one(g, [], [one(g, size, 1) for size in x.shape[:-2]])
    if g.random.random() < 0.75 or x.rank < 2:
        g.add("MatMul", x, g.fresh(one(g, x.shape[-1:], *[[*batch, x.shape[-1], g.size()]] * 5), x.dtype))
    else:
        g.add("MatMul", g.fresh(one(g, x.shape[-2:-1], *[[*batch, g.size(), x.shape[-2]]] * 5), x.dtype), x)


@recipe(2)
def gemm(g: Graph) -> None:
    x, flips, columns = g.pick(FLOATS, range(2, 3)), each(g, 2, 0, 1), g.size()
    rows, depth = x.shape[:: -1 if flips[0] else 1]
    weights = g.fresh([depth, columns][:: -1 if flips[1] else 1], x.dtype)
    bias = one(g, None, g.fresh(one(g, [], [columns], [rows, 1], [rows, columns]), x.dtype))
    g.add("Gemm", x, weights, bias, transA=flips[0], transB=flips[1], alpha=one(g, None, 0.5), beta=one(g, None, 2.0))


@recipe()
def einsum(g: Graph) -> None:
    x = g.pick(FLOATS, range(1, 5))
    sizes = dict(zip("abcd", x.shape, strict=False)) | {"y": g.size(), "z": g.size()}
    terms = ["abcd"[: x.rank], *("".join(each(g, one(g, 1, 2, 3), *sizes)) for _ in range(g.random.randrange(3)))]
    letters = sorted(set("".join(terms)))
    result = one(g, "", "->" + "".join(g.random.sample(letters, g.random.randint(0, len(letters)))))
    others = [g.fresh([one(g, *[sizes[letter]] * 7, 1) for letter in term], x.dtype) for term in terms[1:]]
    if "a" not in "".join(terms[1:]) and "a" in result and g.random.random() < 0.5:
        terms[0], result = terms[0].replace("a", "..."), result.replace("a", "...")
    g.add("Einsum", x, *others, equation=",".join(terms) + result)


@recipe(2)
def attention(g: Graph) -> None:
    query = g.pick(FLOATS, range(4, 5))
    (batch, heads, length, depth), keys, dtype = query.shape, g.size(), query.dtype
    if g.opset >= 23:
        shared = one(g, heads, 1)
        key, value = (g.fresh([batch, shared, keys, width], dtype) for width in (depth, g.size()))
        mask = one(g, None, g.fresh([length, keys], dtype))
        g.add("Attention", query, key, value, mask, is_causal=flag(g), softcap=one(g, None, 2.0))
        return
    key = g.add("Transpose", g.fresh([batch, heads, keys, depth], dtype), perm=[0, 1, 3, 2])
    scores = g.add(word(g, "Mul Div"), g.add("MatMul", query, key), g.fresh([], dtype, positive=True))
    scores = g.add("Add", scores, g.beside(scores)) if g.random.random() < 0.6 else scores
    g.add("MatMul", g.add("Softmax", scores, axis=one(g, 3, 3, 3, 2)), g.fresh([batch, heads, keys, g.size()], dtype))


@recipe(2)
def spelled_out(g: Graph) -> None:
    """What the passes recognise, and near misses."""
    x = g.pick(FLOATS, SOME_AXES)
    axes = one(g, [x.rank - 1], [x.rank - 1], axes_of(g, x.rank))

    def by(op: str, value: Value, number: float) -> Value:
        return g.add(op, value, g.given(np.full(one(g, [], [], [1]), one(g, *[number] * 9, number * 1.1), x.dtype)))

    match word(g, "norm softmax gelu hardswish"):
        case "norm":
            centred = one(g, x, g.add("Sub", x, g.add("ReduceMean", x, axes=axes)))
            spread = g.add("Sqrt", by("Add", g.add("ReduceMean", by("Pow", centred, 2), axes=axes), 0.01))
            g.add("Add", g.add("Mul", g.add("Div", centred, spread), g.beside(x)), g.beside(x))
        case "softmax":
            powers = g.add("Exp", g.add("Sub", x, g.add("ReduceMax", x, axes=one(g, axes, axes, [0]))))
            g.add("Div", powers, g.add("ReduceSum", powers, axes=axes))
        case "gelu":
            by("Mul", g.add("Mul", x, by("Add", g.add("Erf", by("Div", x, 2**0.5)), 1)), 0.5)
        case _:
            clipped = g.add("Clip", by("Add", x, 3), min=np.array(0, x.dtype), max=np.array(6, x.dtype))
            by("Div", g.add("Mul", x, clipped), 6)


def window(g: Graph, axes: int) -> dict[str, Any]:
    kernel = each(g, axes, 1, 2, 3, 3, 5) if g.random.random() < 0.6 else [one(g, 1, 3)] * axes
    automatic = one(g, *[None] * 6, "SAME_UPPER", "SAME_LOWER", "VALID")
    return {
        "kernel_shape": kernel,
        "strides": one(g, None, each(g, axes, 1, 2, 3)),
        "dilations": one(g, None, None, each(g, axes, 1, 2)),
        "auto_pad": automatic,
        "pads": None if automatic else [g.random.randrange(size) for size in kernel * 2],
    }


@recipe(8)
def convolution(g: Graph) -> None:
    x, op = g.pick(FLOATS, one(g, IMAGES, range(4, 5))), word(g, "Conv Conv Conv ConvTranspose")
    channels, options = x.shape[1], window(g, x.rank - 2)
    group = one(g, 1, *[count for count in range(1, channels + 1) if channels % count == 0])
    filters = one(g, 1, 1, 2, 3) if group > 1 else g.size()
    front = [filters * group, channels // group] if op == "Conv" else [channels, filters]
    weights, bias = g.fresh(front + options["kernel_shape"], x.dtype), one(g, None, g.fresh([filters * group], x.dtype))
    extra = options["strides"] and [g.random.randrange(stride) for stride in options["strides"]]
    g.add(op, x, weights, bias, group=group, output_padding=one(g, None, extra), **options)


@recipe(2)
def wide_convolution(g: Graph) -> None:
    """With enough channels and pixels for the methods that transform whole tiles."""
    channels, taps = one(g, 16, 32), one(g, [3, 3], [3, 3], [3], [7])
    x = g.marked(g.fresh([1, channels, *([one(g, 12, 20)] * 2 if len(taps) == 2 else [128])], "float32"))
    pads = one(g, [size // 2 for size in taps] * 2, [size - 1 for size in taps] + [0] * len(taps))
    op, weights = word(g, "Conv Conv ConvTranspose"), g.fresh([channels, channels, *taps], x.dtype)
    g.add(op, x, weights, kernel_shape=taps, pads=pads, strides=[1 if op == "Conv" else 2] * len(taps))


@recipe(4)
def pool(g: Graph) -> None:
    x = g.pick((*FLOATS, "int8", "uint8"), IMAGES)
    op = word(g, "MaxPool MaxPool AveragePool AveragePool LpPool GlobalAveragePool GlobalMaxPool GlobalLpPool")
    options = window(g, x.rank - 2) | {"count_include_pad": flag(g), "p": one(g, 1, 2, 3), "storage_order": flag(g)}
    outputs = one(g, 1, 1, 2) if op == "MaxPool" else 1
    g.add(op, x, outputs=outputs, ceil_mode=flag(g), **options)


@recipe(4)
def normalize(g: Graph) -> None:
    x, op = g.pick(FLOATS, range(2, 6)), word(g, "Batch Batch Instance Layer RMS Group") + "Normalization"
    axis = axis_of(g, x)
    shape = x.shape[axis:] if op[0] in "LR" else x.shape[1:2]
    count = {"B": 4, "R": 1, "L": one(g, 1, 2)}.get(op[0], 2)
    parameters = [g.fresh(shape, x.dtype, positive=position == 3) for position in range(count)]
    g.add(op, x, *parameters, axis=axis, epsilon=one(g, 0.01, 0.1), num_groups=one(g, 1, 2, 3))


@recipe(3)
def resize(g: Graph) -> None:
    x, mode = g.pick(FLOATS, range(2, 6)), word(g, "nearest nearest linear linear" + " cubic" * (g.opset >= 11))
    scales = [1.0] * (x.rank - 2) + each(g, 2, 1 / 3, 0.5, 0.6, 0.75, 1.0, 1.2, 1.5, 2.0, 2.0, 3.0)
    sizes = [*x.shape[:-2], g.size(), g.size()] if g.opset >= 13 and g.random.random() < 0.5 else None
    transforms = "half_pixel pytorch_half_pixel align_corners asymmetric" + " half_pixel_symmetric" * (g.opset >= 19)
    options: dict[str, Any] = {
        "coordinate_transformation_mode": word(g, transforms),
        "nearest_mode": word(g, "round_prefer_floor round_prefer_ceil floor ceil"),
        "antialias": None if mode == "nearest" else flag(g),
        "exclude_outside": flag(g) if mode == "cubic" else None,
        "roi": np.zeros(0, np.float32) if g.opset < 13 else None,
        "scales": None if sizes else np.array(scales, np.float32),
    }
    g.add("Resize" if g.opset >= 10 else "Upsample", x, mode=mode, sizes=sizes, **options)


@recipe()
def grid_sample(g: Graph) -> None:
    x, modes = g.pick(FLOATS, range(4, 5)), "nearest " + ("linear cubic" if g.opset >= 20 else "bilinear bicubic")
    grid = g.given(g.numbers.uniform(-1.5, 1.5, [x.shape[0], 2, 3, 2]).astype(x.dtype))
    padding = word(g, "zeros border reflection")
    g.add("GridSample", x, grid, mode=word(g, modes), padding_mode=padding, align_corners=flag(g))


@recipe(2)
def recurrent(g: Graph) -> None:
    x, (op, gates) = g.pick(("float32",), range(3, 4)), one(g, ("RNN", 1), ("GRU", 3), ("LSTM", 4))
    direction, hidden = word(g, "forward reverse bidirectional"), one(g, 1, 3, 8)
    (steps, batch, width), ways = x.shape, 1 + (direction == "bidirectional")
    weights = [g.fresh([ways, gates * hidden, depth], x.dtype) for depth in (width, hidden)]
    for value in weights:
        value.array = value.array / 4
    lengths = g.given(g.numbers.integers(0, steps + 1, batch).astype(np.int32))
    rest = [g.fresh([ways, 2 * gates * hidden], x.dtype), lengths, g.fresh([ways, batch, hidden], x.dtype)]
    rest += [g.fresh([ways, batch, hidden], x.dtype), g.fresh([ways, 3 * hidden], x.dtype)] if op == "LSTM" else []
    options = {"hidden_size": hidden, "direction": direction, "linear_before_reset": flag(g)}
    g.add(op, x, *weights, *(one(g, None, value) for value in rest), outputs=2, **options)


@recipe(3)
def quantized(g: Graph) -> None:
    def parameters(dtype: str, shape: list[int]) -> list[Value]:
        return [g.given(g.numbers.uniform(0.02, 0.1, shape).astype(np.float32)), g.fresh(shape, dtype)]

    x, (left, right) = g.pick(("float32",), range(2, 5)), each(g, 2, "uint8", "int8")
    if not np.isfinite(x.array).all():
        raise UnfitError
    own, columns, is_conv = parameters(left, []), g.size(), x.rank == 4 and g.random.random() < 0.7
    options = window(g, 2) if is_conv else {}
    shape = [columns, x.shape[1], *options["kernel_shape"]] if is_conv else [x.shape[-1], columns]
    weights, theirs = g.fresh(shape, right), parameters(right, one(g, [], [columns]) if g.opset >= 13 else [])
    levels = g.add("QuantizeLinear", x, *own)
    if g.random.random() < 0.3:
        g.add("ConvInteger" if is_conv else "MatMulInteger", levels, weights, own[1], theirs[1], **options)
    else:
        floats = g.add("DequantizeLinear", levels, *own), g.add("DequantizeLinear", weights, *theirs, axis=1 - is_conv)
        g.add("Conv" if is_conv else "MatMul", *floats, **options)
