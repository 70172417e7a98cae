"""ONNX Runtime's exceptions. Each is an `oarlock.Error` too, and carries Oarlock's message."""

# ruff: noqa: N818

import oarlock


class Fail(oarlock.Error):
    """The model cannot be loaded, or the run failed or was terminated."""


class InvalidArgument(oarlock.InputError):
    """An input or an option is not valid, or a node cannot run on these inputs."""


class NoSuchFile(oarlock.ModelError):
    """The model's file does not exist."""


class InvalidProtobuf(Fail, oarlock.ModelError):
    """The model cannot be read or is not valid."""


class NotImplemented(Fail, NotImplementedError):
    """The model or an option needs something that Oarlock lacks."""


class NodeFailure(InvalidArgument, Fail):
    """ONNX Runtime raises any of several classes for a node that cannot run, so this is all of them."""


class EPFail(Fail, oarlock.DeviceError):
    """The device cannot be opened, or has failed."""


EngineError = EPFail
InvalidGraph = NoModel = InvalidProtobuf
RuntimeException = NodeFailure


def translate(error: oarlock.Error) -> oarlock.Error:
    """What ONNX Runtime would raise."""
    message = str(error)
    if isinstance(error, oarlock.ModelError):
        return NotImplemented(message) if "does not support:" in message else InvalidProtobuf(message)
    kinds = {oarlock.InputError: InvalidArgument, oarlock.InstructionError: NodeFailure, oarlock.DeviceError: EPFail}
    kind: type[oarlock.Error] = kinds.get(type(error), Fail)
    return kind(message)


def unsupported(what: str) -> oarlock.Error:
    return NotImplemented(f"{what} would change the results, and Oarlock does not support it")
