"""Suites that hold the results of Oarlock to those of other runtimes, and to the tests of ONNX itself."""
