"""Runs other people's packages on ONNX Runtime and on the drop-in, and compares. Arguments pick some of them."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from conformance.client_programs import PROGRAMS
from conformance.models import largest_error
from shared.common import CheckError, Tensors, need, tally


def run(name: str, runtime: str) -> Tensors:
    with tempfile.TemporaryDirectory() as folder:
        script, path = Path(__file__).with_name("client_programs.py"), Path(folder, "results.npz")
        if subprocess.run([sys.executable, script, name, runtime, path], check=False).returncode != 0:
            raise CheckError(f"it failed on {runtime}")
        with np.load(path) as saved:
            return dict(saved)


def check(name: str) -> str:
    _, packages, tolerance = PROGRAMS[name]
    for module, requirement in packages.items():
        need(module, requirement)
    wanted, got = run(name, "onnxruntime"), run(name, "oarlock")
    exact = {key: got.pop(key).tolist() for key in list(got) if got[key].dtype.kind != "f"}
    if exact != (theirs := {key: wanted.pop(key).tolist() for key in exact}):
        raise CheckError(f"it gives {exact}, not {theirs}")
    if not (error := largest_error(got, wanted)) <= tolerance:
        raise CheckError(f"error {error:.1e}, where {tolerance:.0e} is allowed")
    return f"error {error:.1e}, {exact}"


def main(names: list[str]) -> int:
    if unknown := sorted(set(names) - set(PROGRAMS)):
        sys.exit(f"unknown clients: {', '.join(unknown)}; there are {', '.join(PROGRAMS)}")
    return tally("clients", ((name, partial(check, name)) for name in names))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(PROGRAMS)))
