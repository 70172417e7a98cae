"""The exceptions. Their messages are those of the command, and name `oarlock` as their module in tracebacks."""


class Error(Exception):
    """Any failure of Oarlock's. An executor or a pipeline is as good as new after one."""

    __module__ = "oarlock"
    # Which of ONNX Runtime's failures it is. The native module may set a finer one.
    _reason = "Other"


class ModelError(Error):
    """The model cannot be fetched or read, is not valid, or needs something that is not supported."""

    __module__ = "oarlock"


class InputError(Error, ValueError):
    """An input is missing, unknown, or of the wrong type or shape; or an option is not valid."""

    __module__ = "oarlock"
    _reason = "InvalidArgument"


class InstructionError(Error):
    """A node cannot run on these inputs, as when sizes do not fit or an index is out of range."""

    __module__ = "oarlock"


class OutOfMemoryError(Error, MemoryError):
    """The memory limit, or the system, does not allow it."""

    __module__ = "oarlock"


class DeviceError(Error):
    """The device cannot be opened, or has failed."""

    __module__ = "oarlock"
    _reason = "DeviceFailed"


class TimeLimitError(Error, TimeoutError):
    """The run's time was up."""

    __module__ = "oarlock"


class CancelledError(Error):
    """The run's `Cancellation` was given."""

    __module__ = "oarlock"


class TaskError(Error):
    """One of a pipeline's threads broke down."""

    __module__ = "oarlock"
