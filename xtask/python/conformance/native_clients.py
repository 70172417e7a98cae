"""Builds the programs of `xtask/clients`, which reach ONNX Runtime through its C interface.

Each is given MiniLM's folder, and prints the seconds of its quickest run and then its results.
"""

import os
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from shared.c_library import PROGRAMS, ROOT, compile_cpp, real_library
from shared.zoo import hub

SOURCES = ROOT / "xtask/clients"


@dataclass(frozen=True, kw_only=True)
class Client:
    command: list[str | Path]
    """What runs on ONNX Runtime, and under `oarlock exec` on Oarlock."""
    variables: dict[str, str] = field(default_factory=dict)
    """What that needs in its environment."""
    own_command: list[str | Path] | None = None
    """Another build to run on Oarlock, if the first cannot be switched."""


def model_folder() -> Path:
    files = ("onnx/model.onnx", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "config.json")
    return [hub("Xenova/all-MiniLM-L6-v2", file)() for file in files][-1].parent


def working_copy(name: str) -> Path:
    return shutil.copytree(SOURCES / name, PROGRAMS / name, dirs_exist_ok=True)


def cpp() -> Client:
    return Client(command=[compile_cpp(SOURCES / "embed.cc", is_linked=True), model_folder()])


def transformers_js() -> Client:
    folder = working_copy("node")
    flags = ["--silent", "--ignore-scripts", "--no-audit", "--no-fund"]
    subprocess.run(["npm", "install", "--prefix", folder, *flags], check=True)
    return Client(command=["node", folder / "embed.mjs", model_folder()])


def build_crate(kind: str, *flags: str, **variables: str) -> Path:
    folder = working_copy("ort")
    build = ["cargo", "build", "--quiet", "--target-dir", kind, *flags]
    subprocess.run(build, cwd=folder, env=os.environ | variables, check=True)
    return folder / kind / "debug/ort-client"


def ort() -> Client:
    program = build_crate("dynamic", "--features=dynamic")
    return Client(command=[program, model_folder()], variables={"ORT_DYLIB_PATH": str(real_library())})


def ort_static() -> Client:
    """It is compared with the crate that loads the real library, since ONNX Runtime publishes no static one."""
    folder = PROGRAMS / "static"
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(os.environ["OARLOCK_STATIC_LIBRARY"], folder / "libonnxruntime.a")
    # Cargo does not notice that a native library has changed.
    shutil.rmtree(PROGRAMS / "ort/static", ignore_errors=True)
    program = build_crate("static", ORT_LIB_PATH=str(folder), ORT_CXX_STDLIB="")
    dynamic = ort()
    return Client(command=dynamic.command, variables=dynamic.variables, own_command=[program, model_folder()])


NATIVE: dict[str, Callable[[], Client]] = {
    "cpp": cpp,
    "transformers.js": transformers_js,
    "ort": ort,
    "ort-static": ort_static,
}
