"""The part of `onnxruntime.transformers` that Optimum needs to run a model.

Where ONNX Runtime is installed, `install()` serves its whole package in the place of this one.
"""
