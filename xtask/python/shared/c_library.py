"""The real ONNX Runtime's C library and headers, and C++ programs that are built against them."""

import importlib.util
import subprocess
from pathlib import Path

from shared.common import CACHE

ROOT = Path(__file__).parents[3]
PROGRAMS = CACHE / "clients"
# The newest build for the CPU that conda-forge has. The Python package has a newer library, but no headers.
_PACKAGE = "onnxruntime-cpp=1.24.2=*_cpu"


def real_library() -> Path:
    """The library in ONNX Runtime's Python package, which is not imported."""
    spec = importlib.util.find_spec("onnxruntime")
    assert spec and spec.origin
    return next(Path(spec.origin).parent.glob("capi/libonnxruntime.so.*"))


def compile_cpp(source: Path, *, is_linked: bool) -> Path:
    """Builds a program against ONNX Runtime's headers and, if it `is_linked`, against their library."""
    prefix = PROGRAMS / "onnxruntime-cpp"
    headers = prefix / "include/onnxruntime/core/session"
    if not headers.exists():
        channel = ["--override-channels", "--channel", "conda-forge"]
        subprocess.run(["micromamba", "create", "--quiet", "--yes", *channel, "--prefix", prefix, _PACKAGE], check=True)
    program = PROGRAMS / source.stem
    libraries = [f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lonnxruntime"] if is_linked else ["-ldl"]
    flags = ["-std=c++17", "-g", "-pthread", "-isystem", str(headers)]
    subprocess.run(["g++", *flags, source, *libraries, "-o", program], check=True)
    return program
