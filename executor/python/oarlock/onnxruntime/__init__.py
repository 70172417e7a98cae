"""ONNX Runtime's Python interface, on Oarlock.

Write `import oarlock.onnxruntime as ort` in your own code. For other people's, call `install()` before they import
`onnxruntime`. An option that only tunes, or allows a less exact result, is accepted and has no effect. One that
demands other results raises `NotImplemented`.
"""

from oarlock.onnxruntime import capi
from oarlock.onnxruntime._binding import IOBinding
from oarlock.onnxruntime._environment import (
    OrtAllocatorType,
    OrtArenaCfg,
    OrtMemoryInfo,
    OrtMemType,
    create_and_register_allocator,
    disable_telemetry_events,
    enable_telemetry_events,
    get_build_info,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
    set_seed,
)
from oarlock.onnxruntime._install import install
from oarlock.onnxruntime._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from oarlock.onnxruntime._providers import get_all_providers, get_available_providers, get_device
from oarlock.onnxruntime._session import InferenceSession, ModelMetadata, NodeArg
from oarlock.onnxruntime._value import OrtValue

__version__ = get_version_string()
"""The version of ONNX Runtime whose interface this follows. Oarlock's own is `oarlock.__version__`."""

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "capi",
    "create_and_register_allocator",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]
