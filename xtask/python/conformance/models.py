"""Compares Oarlock with ONNX Runtime on the models that are named as arguments, or on all that need no PyTorch."""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

from shared.common import CheckError, Tensors, run, tally
from shared.zoo import EXPORTED, ZOO, Model


def reference(path: Path, inputs: Tensors) -> Tensors:
    """What ONNX Runtime computes with its optimiser off."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True))


def largest_error(got: Tensors, wanted: Tensors) -> float:
    """As a share of each output's largest magnitude. It is NaN if any element is."""
    ours, theirs = ({name: (array.dtype, array.shape) for name, array in side.items()} for side in (got, wanted))
    if ours != theirs:
        raise CheckError(f"the outputs are {ours}, not {theirs}")
    errors = [
        np.abs(got[name].astype(np.float64) - array).max() / max(float(np.abs(array).max()), 1e-30)
        for name, array in wanted.items()
        if array.size
    ]
    return float(np.max(errors, initial=0))


def check(model: Model) -> str:
    path, worst = model.fetch(), 0.0
    for inputs in model.feeds():
        alone, shared = (run(path, inputs, "--threads", threads) for threads in (1, 2))
        error = largest_error(alone, reference(path, inputs))
        if not error <= model.tolerance:
            raise CheckError(f"error {error:.1e}, where {model.tolerance:.0e} is allowed")
        if any(shared[name].tobytes() != array.tobytes() for name, array in alone.items()):
            raise CheckError("one thread and two give different bits")
        worst = max(worst, error)
    return f"error {worst:.1e}"


def main(names: list[str]) -> int:
    known = ZOO | EXPORTED
    if unknown := sorted(set(names) - set(known)):
        sys.exit(f"unknown models: {', '.join(unknown)}; there are {', '.join(known)}")
    return tally("models", ((name, partial(check, known[name])) for name in names))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(ZOO)))
