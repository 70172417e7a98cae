"""Runs ONNX and Paddle models from a plan made once.

    executor = oarlock.Executor("model.onnx")
    outputs = executor.run({"images": images})

`oarlock.onnxruntime` offers the same through ONNX Runtime's interface.

Whatever is marked unstable is specific to CUDA, has not yet run on a GPU, and may change in any release.
"""

from oarlock import _cuda, _native
from oarlock._errors import (
    CancelledError,
    DeviceError,
    Error,
    InputError,
    InstructionError,
    ModelError,
    OutOfMemoryError,
    TaskError,
    TimeLimitError,
)
from oarlock._executor import Executor
from oarlock._model import Metadata, Options, Port, Statistics
from oarlock._native import Cancellation, Profile, Scope, Span, Tensor, ThreadPool
from oarlock._pipeline import Pipeline, Stage

__version__ = _native.VERSION

_cuda.offer_packages()

__all__ = [
    "Cancellation",
    "CancelledError",
    "DeviceError",
    "Error",
    "Executor",
    "InputError",
    "InstructionError",
    "Metadata",
    "ModelError",
    "Options",
    "OutOfMemoryError",
    "Pipeline",
    "Port",
    "Profile",
    "Scope",
    "Span",
    "Stage",
    "Statistics",
    "TaskError",
    "Tensor",
    "ThreadPool",
    "TimeLimitError",
]
