"""Single operators at the sizes that real models give them, with a module for each family."""

from benchmarks.operator_cases import (
    attention,
    axes,
    classical,
    decoders,
    elementwise,
    generators,
    moving,
    products,
    quantized,
    values,
    windows,
)
from benchmarks.operator_cases.case import Case

FAMILIES = (elementwise, axes, moving, windows, products, attention, decoders, quantized, generators, classical, values)

NO_WORK = "It computes nothing in a run"
NOT_IN_PEER = "ONNX Runtime cannot run it"
WITHOUT_A_CASE = {
    NO_WORK: "Constant MemcpyFromHost MemcpyToHost Optional OptionalGetElement OptionalHasElement Shape Size",
    NOT_IN_PEER: "DequantizePacked Expm1 GeGLU GroupedMatMul Log1p LogCumSumExp Pack SwiGLU Unpack"
    " ai.onnx.preview.FlexAttention",
    "It takes a map of one row, so a call's own cost hides it": "ai.onnx.ml.CastMap ai.onnx.ml.DictVectorizer",
    "It only labels its input, and the command makes no maps of that": "ai.onnx.ml.ZipMap",
}


def all_cases() -> list[Case]:
    return [case for family in FAMILIES for case in family.cases()]
