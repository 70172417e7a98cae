import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self, Unpack, final

from numpy.typing import DTypeLike, NDArray

from oarlock import _model

__all__ = [
    "NO_MODEL_VERSION",
    "ONNXRUNTIME_VERSION",
    "VERSION",
    "Borrowed",
    "Cancellation",
    "Engine",
    "Files",
    "Flow",
    "Options",
    "Profile",
    "RunOptions",
    "Scope",
    "SessionProfile",
    "SessionSettings",
    "Span",
    "Staging",
    "Tensor",
    "ThreadPool",
    "adopt",
    "announce_session",
    "borrow_memory",
    "build_info",
    "command",
    "copy_from_gpu",
    "synchronize",
    "upload",
    "why_unavailable",
]

NO_MODEL_VERSION: int
ONNXRUNTIME_VERSION: str
VERSION: str

@final
class Cancellation:
    """Stops runs from another thread. Give it to any number of them as `cancellation`."""

    def __new__(cls) -> Self: ...
    def cancel(self) -> None:
        """Makes every run that has this signal, now or later, raise `CancelledError`."""
    @property
    def cancelled(self) -> bool: ...

@final
class ThreadPool:
    """Threads that several executors share. Give it to any number of them as `threads`."""

    def __new__(cls, threads: int | None = None) -> Self: ...
    @property
    def threads(self) -> int:
        """The threads that one run may use, the caller's included."""

@final
class Scope:
    """Named tensors that outlive a run. Lookups fall through to the parent, and give a copy."""

    def __new__(cls) -> Self: ...
    def child(self) -> Scope:
        """A new scope whose lookups fall through to this one."""
    def truncate(self, length: int) -> None:
        """Cuts each cache that runs have appended to back to `length` rows. Other variables stay as they are."""
    def __getitem__(self, name: str, /) -> NDArray[Any]: ...
    def __setitem__(self, name: str, value: Any, /) -> None: ...
    def __delitem__(self, name: str, /) -> None: ...
    def __contains__(self, name: str, /) -> bool: ...

@final
class Span:
    """One run of one kernel. Times are in seconds."""

    @property
    def operation(self) -> str: ...
    @property
    def nodes(self) -> list[str]: ...
    @property
    def thread(self) -> int: ...
    @property
    def stage(self) -> int: ...
    @property
    def micro_batch(self) -> int: ...
    @property
    def start(self) -> float: ...
    @property
    def duration(self) -> float: ...
    @property
    def operations(self) -> int: ...
    @property
    def bytes(self) -> int: ...

@final
class Profile:
    """Collects the time of every kernel in the runs that it is given to as `profile`."""

    def __new__(cls) -> Self: ...
    def spans(self) -> list[Span]:
        """Every kernel so far, in the order in which they ended."""
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes them as a JSON trace that Perfetto opens."""

@final
class Tensor:
    """A result of `Executor.queue`, which stays on the executor's device and is shared through DLPack.

    One on a GPU is unstable.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def device(self) -> str: ...
    def wait(self) -> None:
        """Waits until it is ready. Like every way to its elements, this raises the error of a run that has failed."""
    def numpy(self) -> NDArray[Any]:
        """Waits until it is ready, and gives a copy in the host's memory."""
    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...
    def _address(self) -> int: ...
    def _copy_to(self, address: int) -> None: ...

@final
class Borrowed:
    @property
    def gpu(self) -> int: ...
    @property
    def address(self) -> int: ...
    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> list[int]: ...

@final
class Options:
    def __new__(cls, **options: Unpack[_model.Options]) -> Self: ...

@final
class Staging:
    def __new__(
        cls,
        common: Options,
        stages: int | None,
        micro_batches: int,
        credits: int,
        cut_after: Sequence[str],
        batch_axes: dict[str, int | None],
        stage_options: dict[int, Options],
    ) -> Self: ...

@final
class RunOptions:
    def __new__(
        cls,
        scope: Scope | None = None,
        timeout: float | None = None,
        seed: int | None = None,
        cancellation: Cancellation | None = None,
        profile: Profile | None = None,
        check_finite: bool = False,
        stream: Any = None,
    ) -> Self: ...

@final
class Flow:
    def feed(self, batch: dict[str, Any]) -> bool: ...
    def end(self) -> None: ...
    def take(self) -> list[Any] | None: ...
    def close(self) -> None: ...

@final
class Files:
    def snapshot(self) -> Files: ...
    def copy_to(self, path: str | os.PathLike[str]) -> None: ...

@final
class SessionSettings:
    def __new__(cls, threads: int = 0, optimization_level: int = 99) -> Self: ...
    @property
    def threads(self) -> int: ...
    @property
    def optimizes(self) -> bool: ...
    @property
    def allows_host(self) -> bool: ...
    def add_entry(self, key: str, value: str) -> None: ...
    def add_initializer(self, name: str, value: Any, is_external: bool) -> None: ...
    def add_data_file(self, location: str, contents: bytes) -> None: ...
    def open(self, source: str | bytes) -> Files: ...

@final
class SessionProfile:
    def __new__(cls, prefix: str) -> Self: ...
    def collector(self) -> Profile: ...
    @property
    def start_nanoseconds(self) -> int: ...
    def note_ready(self) -> None: ...
    def save(self) -> Path: ...

@final
class Engine:
    @staticmethod
    def whole(source: str | bytes | Files, options: Options) -> Engine: ...
    @staticmethod
    def staged(source: str | bytes | Files, options: Staging, sample: dict[str, Any]) -> Engine: ...
    @property
    def files(self) -> Files: ...
    @property
    def inputs(self) -> list[dict[str, Any]]: ...
    @property
    def outputs(self) -> list[dict[str, Any]]: ...
    @property
    def metadata(self) -> dict[str, Any]: ...
    @property
    def stages(self) -> list[dict[str, Any]]: ...
    def statistics(self) -> list[dict[str, Any]]: ...
    def run(self, inputs: dict[str, Any], names: Sequence[str] | None, options: RunOptions) -> list[Any]: ...
    def run_into(
        self, inputs: dict[str, Any], out: dict[str, NDArray[Any]], names: Sequence[str], options: RunOptions
    ) -> list[Any]: ...
    def queue(self, inputs: dict[str, Any], names: Sequence[str] | None, options: RunOptions) -> dict[str, Tensor]: ...
    def stream(self, names: Sequence[str] | None, options: RunOptions) -> Flow: ...
    def inherit(self) -> None: ...
    def restart(self) -> bool: ...

def adopt(value: Any) -> NDArray[Any] | Borrowed: ...
def borrow_memory(gpu: int, address: int, dtype: str, shape: Sequence[int]) -> Any: ...
def announce_session(files: Files) -> None: ...
def build_info() -> str: ...
def why_unavailable(place: str) -> str | None: ...
def synchronize(place: str) -> None: ...
def command(arguments: Sequence[str]) -> int: ...
def copy_from_gpu(gpu: int, address: int, target: bytearray) -> None: ...
def upload(value: Any, place: str) -> Tensor: ...
