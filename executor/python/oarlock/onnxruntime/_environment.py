"""What ONNX Runtime sets for a whole process. Most of it tunes parts that Oarlock does not have, and does nothing."""

import enum
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oarlock import _cuda, _native

VERSION = _native.ONNXRUNTIME_VERSION


@dataclass
class _Defaults:
    seed: int = 0
    threads: int = 0


DEFAULTS = _Defaults()


class OrtAllocatorType(enum.IntEnum):
    """A kind of allocator."""

    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(enum.IntEnum):
    """A kind of memory."""

    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


@dataclass
class OrtMemoryInfo:
    """Names memory for `create_and_register_allocator`."""

    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType


class OrtArenaCfg:
    """Settings of ONNX Runtime's arena, which have no effect."""

    def __init__(self, *settings: Any) -> None:
        pass


def create_and_register_allocator(memory_info: OrtMemoryInfo, arena: OrtArenaCfg | None) -> None:
    """Does nothing: each session plans its own memory."""


def set_seed(seed: int) -> None:
    """Sets the seed of random operators, for the sessions that are made from now on."""
    DEFAULTS.seed = seed


def set_global_thread_pool_sizes(intra_op_num_threads: int, inter_op_num_threads: int) -> None:
    """Sets the threads of later sessions that have `use_per_session_threads` off."""
    DEFAULTS.threads = intra_op_num_threads


def get_version_string() -> str:
    """The version of ONNX Runtime whose interface this follows."""
    return VERSION


def get_build_info() -> str:
    """Says what really runs the models."""
    return _native.build_info()


def set_default_logger_severity(severity: int) -> None:
    """Does nothing: Oarlock keeps no log."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Does nothing: Oarlock keeps no log."""


def disable_telemetry_events() -> None:
    """Does nothing: Oarlock has no telemetry."""


def enable_telemetry_events() -> None:
    """Does nothing: Oarlock has no telemetry."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """Has CUDA's libraries looked for in `directory` first. Those of pip's packages are found without this call."""
    if directory:
        _cuda.prefer(str(Path(directory).resolve()))
