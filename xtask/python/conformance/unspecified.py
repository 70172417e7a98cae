"""The nodes whose results ONNX leaves open, so that no runtime can be held to a peer's."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

RECURRENT, SEARCHES = ("RNN", "GRU", "LSTM"), ("ArgMax", "ArgMin", "Hardmax")
# ONNX does not say whether these skip a NaN, or an infinity that has a weight of zero.
FINITE_ONLY = ("MaxPool", "GlobalMaxPool", "Resize", "Upsample", "GridSample", *SEARCHES, *RECURRENT)


def has_odd_window(op: str, attributes: dict[str, Any]) -> bool:
    """Whether automatic padding would be negative, or would have to allow for a dilated pool."""
    kernel = np.array(attributes["kernel_shape"])
    reach = (kernel - 1) * attributes.get("dilations", 1) + 1
    if not attributes.get("auto_pad", b"").startswith(b"SAME"):
        return False
    # ONNX does specify a dilated pool, but both peers pad it as if it were not dilated.
    return bool(np.any(reach < attributes.get("strides", 1)) or ("Pool" in op and np.any(reach != kernel)))


def is_unspecified(node: onnx.NodeProto, operands: list[NDArray[Any]]) -> bool:
    op, x = node.op_type, operands[0]
    attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    is_finite = [bool(np.isfinite(operand).all()) for operand in operands]
    if not all(is_finite) and (op in FINITE_ONLY or attributes.get("reduction") in (b"min", b"max")):
        return True
    if "kernel_shape" in attributes:
        # Padding may be skipped, or multiplied as zeros.
        return not all(is_finite[1:]) or has_odd_window(op, attributes)
    return x.size == 0 and op in SEARCHES + RECURRENT
