"""The options of a session and of a run."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import oarlock
from oarlock import _native
from oarlock.onnxruntime._environment import DEFAULTS
from oarlock.onnxruntime._errors import InvalidArgument, unsupported
from oarlock.onnxruntime._value import OrtValue


class GraphOptimizationLevel(enum.IntEnum):
    """With `ORT_DISABLE_ALL`, nothing is folded or fused. The other levels are alike."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    """Has no effect: Oarlock chooses by cost, and the bits are the same either way."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    """Has no effect: Oarlock chooses the order."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(frozen=True, kw_only=True)
class _Initializer:
    name: str
    value: OrtValue
    is_external: bool


@dataclass(slots=True, eq=False, kw_only=True)
class SessionOptions:
    """How a session is built. Oarlock follows the first six settings, and accepts the rest."""

    intra_op_num_threads: int = 0
    use_per_session_threads: bool = True
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    """Where to write a copy of the model with all its weights. It is not optimised: Oarlock does that at each load."""

    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _sizes: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _initializers: list[_Initializer] = field(default_factory=list, init=False, repr=False)
    _data_files: dict[str, bytes] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Adds an entry. One that only tunes, or allows a less exact result, has no effect.

        One that demands other results than Oarlock's raises `NotImplemented`.
        """
        _native.SessionSettings().add_entry(key, value)
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """The value of an entry that was added."""
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Makes `get_inputs` and `get_outputs` show this size for the axes of this name. Others can still be run."""
        self._sizes[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Has no effect: Oarlock plans for each shape that it meets."""

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Puts a tensor in the place of the model's initialiser of this name, if it has one."""
        self._initializers.append(_Initializer(name=name, value=value, is_external=False))

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        """Puts tensors in the place of initialisers that the model must have. Their external data is not needed."""
        if len(names) != len(values):
            raise InvalidArgument("give as many values as names")
        for name, value in zip(names, values, strict=True):
            self._initializers.append(_Initializer(name=name, value=value, is_external=True))

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """Gives the contents of the files of external data that the model calls by these names."""
        if not len(names) == len(buffers) == len(lengths):
            raise InvalidArgument("give as many buffers and lengths as names")
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._data_files[name] = bytes(memoryview(buffer).cast("B")[:length])

    def register_custom_ops_library(self, path: str) -> None:
        """Raises `NotImplemented`."""
        raise unsupported("a library of custom operators")

    def _settings(self) -> _native.SessionSettings:
        threads = self.intra_op_num_threads if self.use_per_session_threads else DEFAULTS.threads
        settings = _native.SessionSettings(threads, self.graph_optimization_level)
        for key, value in self._entries.items():
            settings.add_entry(key, value)
        for initializer in self._initializers:
            settings.add_initializer(initializer.name, initializer.value.numpy(), initializer.is_external)
        for location, contents in self._data_files.items():
            settings.add_data_file(location, contents)
        return settings


@dataclass(slots=True, eq=False, kw_only=True)
class RunOptions:
    """How a run goes. Oarlock follows `terminate`, and accepts the rest."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False

    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _cancellation: oarlock.Cancellation = field(default_factory=oarlock.Cancellation, init=False, repr=False)

    @property
    def terminate(self) -> bool:
        """Setting it makes every run that has these options raise `Fail`, until it is cleared."""
        return self._cancellation.cancelled

    @terminate.setter
    def terminate(self, terminate: bool) -> None:
        if terminate:
            self._cancellation.cancel()
        elif self._cancellation.cancelled:
            self._cancellation = oarlock.Cancellation()

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Accepts an entry, which has no effect."""
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        """The value of an entry that was added."""
        return _entry(self._entries, key)

    def add_active_adapter(self, adapter: Any) -> None:
        """Raises `NotImplemented`."""
        raise unsupported("a LoRA adapter")


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"there is no configuration entry {key}")
    return entries[key]
