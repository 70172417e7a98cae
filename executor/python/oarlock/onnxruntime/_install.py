"""Makes `import onnxruntime` give this package."""

import importlib.metadata
import os
import sys
import warnings
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from oarlock.onnxruntime import _tools
from oarlock.onnxruntime._environment import VERSION

_NAME = "onnxruntime"


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: {VERSION}\n" if filename == "METADATA" else None

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parents[1] / path


class _Finder(importlib.metadata.DistributionFinder):
    """Finds ONNX Runtime's tools, and answers the libraries that ask `importlib.metadata` whether it is installed."""

    def find_spec(self, fullname: str, *_: Any, **__: Any) -> ModuleSpec | None:
        return _tools.find_package(fullname)

    def find_distributions(self, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        if getattr(context, "name", None) == _NAME:
            yield _Distribution()


def install() -> None:
    """Makes every later `import onnxruntime` in this process give this package, whether or not the real one is there.

    Modules that have imported the real one already keep it, and a warning says so.
    """
    package = sys.modules["oarlock.onnxruntime"]
    earlier = sys.modules.get(_NAME)
    if earlier is package:
        return
    if earlier is not None:
        warnings.warn(
            "onnxruntime was imported before install(), and the modules that did so still use it", stacklevel=2
        )
    if "onnxruntime_genai" in sys.modules:
        warnings.warn("onnxruntime_genai was imported before install(), and still uses ONNX Runtime", stacklevel=2)
    for name in [name for name in sys.modules if name.startswith(f"{_NAME}.")]:
        del sys.modules[name]
    # Submodules such as onnxruntime.capi are then found in this package's folder. So is the C library, for which
    # onnxruntime-genai looks there.
    sys.modules[_NAME] = package
    sys.meta_path.insert(0, _Finder())
