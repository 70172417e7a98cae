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


# By the names of `Reason` in Rust. Any other is a `Fail`.
_CLASSES: dict[str, type[oarlock.Error]] = {
    "InvalidArgument": InvalidArgument,
    "MissingInput": InvalidArgument,
    "NoSuchFile": NoSuchFile,
    "InvalidModel": InvalidProtobuf,
    "UnsupportedModel": NotImplemented,
    "NotImplemented": NotImplemented,
    "IndexOutOfRange": NodeFailure,
    "NodeFailed": NodeFailure,
    "DeviceFailed": EPFail,
}


def exception(reason: str, message: str) -> oarlock.Error:
    """What ONNX Runtime raises for a failure of this sort."""
    error = _CLASSES.get(reason, Fail)(message)
    error._reason = reason
    return error


def translate(error: oarlock.Error) -> oarlock.Error:
    """What ONNX Runtime would raise."""
    return exception(error._reason, str(error))


def unsupported(what: str) -> oarlock.Error:
    return NotImplemented(f"{what} would change the results, and Oarlock does not support it")
