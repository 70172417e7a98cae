"""What the scripts share. `cargo xtask` starts them, with a cache folder and the command to test."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

CACHE = Path(os.environ["OARLOCK_CACHE"])

Tensors = dict[str, NDArray[Any]]
# A name, and a function that raises `CheckError` if it fails, and may return something to show if it passes.
Check = tuple[str, Callable[[], str | None]]

# The flags of a run with and without the passes.
BOTH_WAYS: list[list[str]] = [[], ["--no-optimize"]]


class CheckError(Exception):
    """Oarlock failed, or gave a wrong answer."""


def tally(title: str, checks: Iterable[Check]) -> int:
    """Runs every check, and returns the script's exit status. Having none is a failure."""
    passed = failed = 0
    for name, check in checks:
        try:
            if remark := check():
                print(f"ok      {name}: {remark}")
            passed += 1
        except CheckError as failure:
            print(f"FAILED  {name}: {failure}")
            failed += 1
    print(f"{title}: {passed} passed, {failed} failed")
    return int(failed > 0 or passed == 0)


def need(module: str, *pip_arguments: str) -> None:
    """Installs a heavy package at its first use."""
    if importlib.util.find_spec(module) is None:
        subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *pip_arguments], check=True)
        importlib.invalidate_caches()


def oarlock(*arguments: object) -> subprocess.CompletedProcess[str]:
    command = [os.environ["OARLOCK"], *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def on_inputs(subcommand: str, model: Path, inputs: Tensors, *flags: object) -> str:
    """The standard output of `run`, `bench` or `inspect`, which must succeed."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "inputs.npz")
        np.savez(path, allow_pickle=False, **inputs)
        done = oarlock(subcommand, model, "--inputs", path, *flags)
    if done.returncode != 0:
        raise CheckError(f"exit {done.returncode}: {done.stderr.strip()}")
    return done.stdout


def run(model: Path, inputs: Tensors, *flags: object) -> Tensors:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "outputs.npz")
        on_inputs("run", model, inputs, "--outputs", path, *flags)
        with np.load(path) as saved:
            return dict(saved)
