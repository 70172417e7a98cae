"""Execution providers, as Oarlock's devices."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import oarlock
from oarlock import _native

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]
Settings = dict[str, dict[str, str]]
"""The options of each provider, with the preferred one first."""


def get_all_providers() -> list[str]:
    """The providers that Oarlock has."""
    return [CUDA, CPU]


@functools.cache
def _why_no_gpu() -> str | None:
    return _native.why_unavailable("cuda:0")


def _has_gpu() -> bool:
    return _why_no_gpu() is None


def get_available_providers() -> list[str]:
    """Those that this machine can use."""
    return [CUDA, CPU] if _has_gpu() else [CPU]


def get_device() -> str:
    """`GPU` if this machine has one that Oarlock can run on, and otherwise `CPU`."""
    return "GPU" if _has_gpu() else "CPU"


def choose(providers: Providers | None, provider_options: Sequence[Mapping[str, Any]] | None) -> Settings:
    """The first provider that is available, and then the CPU. Each that is passed over gets a warning."""
    if isinstance(providers, str):
        raise ValueError("give providers as a list")
    pairs = [(provider, {}) if isinstance(provider, str) else provider for provider in providers or []]
    if providers and provider_options:
        if len(provider_options) != len(pairs):
            raise ValueError("providers and provider_options must be of the same length")
        pairs = [(name, options) for (name, _), options in zip(pairs, provider_options, strict=True)]
    for name, options in pairs:
        if name == CPU:
            break
        if name == CUDA and _has_gpu():
            return {CUDA: {"device_id": "0"} | {key: str(value) for key, value in options.items()}, CPU: {}}
        cause = f": {_why_no_gpu()}" if name == CUDA else ""
        available = ", ".join(get_available_providers())
        warnings.warn(f"{name} is not available{cause}; Oarlock has {available}", stacklevel=3)
    return {CPU: {}}


def device_options(settings: Settings, allow_host: bool) -> oarlock.Options:
    if (cuda := settings.get(CUDA)) is None:
        return {}
    limit = int(cuda.get("gpu_mem_limit", 0))
    return {
        "device": f"cuda:{cuda['device_id']}",
        "precision": "tf32" if cuda.get("use_tf32") in ("1", "True") else "f32",
        "memory_limit": limit if 0 < limit < 2**63 else None,
        "allow_host": allow_host,
    }


def stream(settings: Settings) -> int | None:
    return int(settings.get(CUDA, {}).get("user_compute_stream", 0)) or None
