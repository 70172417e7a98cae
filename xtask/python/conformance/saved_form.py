"""The form in which ONNX Runtime saves a model that it has optimised: fused, with its default attributes written."""

from pathlib import Path

import onnxruntime


def save_optimized(model: Path, saved: Path) -> onnxruntime.InferenceSession:
    """Applies every optimisation but the one that lays weights out for this processor, and returns that session."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(saved)
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model, options, disabled_optimizers=["NchwcTransformer"])
