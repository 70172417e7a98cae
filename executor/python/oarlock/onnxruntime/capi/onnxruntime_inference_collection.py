"""Where ONNX Runtime defines its session."""

from oarlock.onnxruntime._binding import IOBinding
from oarlock.onnxruntime._session import InferenceSession
from oarlock.onnxruntime._value import OrtValue

__all__ = ["IOBinding", "InferenceSession", "OrtValue"]
