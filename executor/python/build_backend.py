"""Maturin's build back end, but with wheels that are tagged for the oldest `manylinux` that they can run on.

Under pip, maturin gives the tag `linux` unless it is told otherwise, and `pyproject.toml` cannot tell it.
"""

import os
from collections.abc import Mapping
from typing import Any

import maturin
from maturin import (
    build_editable,
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_wheel",
]

os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"


def build_wheel(
    wheel_directory: str, config_settings: Mapping[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    # With no value, the flag has maturin work the tag out from the symbols that the build uses.
    arguments = [*maturin.get_maturin_pep517_args(config_settings), "--compatibility"]
    return str(maturin.build_wheel(wheel_directory, {"maturin.build-args": arguments}, metadata_directory))
