"""Runs other people's programs on ONNX Runtime and then through `oarlock exec`, and compares their results and times.

Arguments pick some of them.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from conformance.client_programs import PROGRAMS
from conformance.models import largest_error
from conformance.native_clients import NATIVE
from shared.common import CheckError, Tensors, need, tally

# What `oarlock exec` says if the program ran on ONNX Runtime after all.
NOT_SWITCHED = "made no session on Oarlock"
NATIVE_TOLERANCE = 1e-4


def run(command: Sequence[str | Path], on_oarlock: bool, **variables: str) -> str:
    """The standard output of a program."""
    switch = [os.environ["OARLOCK"], "exec", "--"] if on_oarlock else []
    done = subprocess.run([*switch, *command], env=os.environ | variables, capture_output=True, text=True, check=False)
    if done.returncode != 0 or NOT_SWITCHED in done.stderr:
        raise CheckError(f"it failed on {'Oarlock' if on_oarlock else 'ONNX Runtime'}:\n{done.stderr[-2000:]}")
    return done.stdout


def compare(got: Tensors, wanted: Tensors, tolerance: float) -> str:
    speed = float(wanted.pop("seconds") / got.pop("seconds"))
    exact = {key: got.pop(key).tolist() for key in list(got) if got[key].dtype.kind != "f"}
    if exact != (theirs := {key: wanted.pop(key).tolist() for key in exact}):
        raise CheckError(f"it gives {exact}, not {theirs}")
    if not (error := largest_error(got, wanted)) <= tolerance:
        raise CheckError(f"error {error:.1e}, where {tolerance:.0e} is allowed")
    return f"{speed:.2f} times as fast, error {error:.1e}" + (f", {exact}" if exact else "")


def check_python(name: str) -> str:
    _, packages, tolerance = PROGRAMS[name]
    for module, requirement in packages.items():
        need(module, *requirement.split())

    def results(on_oarlock: bool) -> Tensors:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "results.npz")
            run([sys.executable, Path(__file__).with_name("client_programs.py"), name, path], on_oarlock)
            with np.load(path) as saved:
                return dict(saved)

    wanted = results(on_oarlock=False)
    return compare(results(on_oarlock=True), wanted, tolerance)


def check_native(name: str) -> str:
    client = NATIVE[name]()

    def results(command: Sequence[str | Path], on_oarlock: bool) -> Tensors:
        numbers = np.array(run(command, on_oarlock, **client.variables).split(), np.float64)
        return {"seconds": numbers[0], "results": numbers[1:]}

    wanted = results(client.command, on_oarlock=False)
    return compare(results(client.own_command or client.command, on_oarlock=True), wanted, NATIVE_TOLERANCE)


def main(names: list[str]) -> int:
    checks = dict.fromkeys(NATIVE, check_native) | dict.fromkeys(PROGRAMS, check_python)
    if unknown := sorted(set(names) - set(checks)):
        sys.exit(f"unknown clients: {', '.join(unknown)}; there are {', '.join(checks)}")
    return tally("clients", ((name, partial(checks[name], name)) for name in names or checks))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
