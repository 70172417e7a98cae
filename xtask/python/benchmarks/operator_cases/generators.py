"""Operators that make a tensor from a few numbers, or by chance."""

from collections.abc import Iterator

from benchmarks.operator_cases.case import BLOCK, MICROSOFT, Case, f32, i64, longs, node, number

# Their values are not those of any other runtime.
RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}


def counted() -> Iterator[Case]:
    yield from node("ConstantOfShape", [longs(*BLOCK)])
    yield from node("EyeLike", [(1024, 1024)])
    for name in ("Range", MICROSOFT + "Range"):
        yield from node(name, [number(0), number(1 << 20), number(1)], types=(f32, i64))
    for name in ("BlackmanWindow", "HammingWindow", "HannWindow"):
        yield from node(name, [i64(4096)])
    yield from node("MelWeightMatrix", [i64(128), i64(2048), i64(16000), f32(0), f32(8000)])


def random() -> Iterator[Case]:
    for name in ("RandomNormal", "RandomUniform"):
        yield from node(name, [], shape=BLOCK)
        yield from node(f"{name}Like", [BLOCK])
    yield from node("Bernoulli", [BLOCK])
    yield from node("Multinomial", [(8, 50000)], sample_size=4)


def cases() -> list[Case]:
    return [*counted(), *random()]
