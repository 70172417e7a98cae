"""Times every operator that Oarlock imports beside ONNX Runtime, on one thread, and lists the slowest first.

Arguments are patterns, such as `MaxPool` or `float64$`, that pick rows by their names. Without any, all rows run.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from benchmarks.operator_cases import WITHOUT_A_CASE, all_cases
from benchmarks.operator_cases.case import Case
from benchmarks.operator_cases.generators import RANDOM
from benchmarks.peers import onnx_runtime, processor
from shared.common import CheckError, run

ROUNDS = 2
SECONDS = 0.04
FEWEST_RUNS = 3
# A row that is slower than this is a cliff. It gets as many rounds again, in case the machine was busy.
CLIFF = 0.6
# What a call costs either runtime, whatever it computes. With it, rows that do next to nothing count little.
CALL_MS = 0.02
# Results may differ by this share of the largest. The conformance suites hold them much closer.
TOLERANCE = 5e-3
OPERATORS_PAGE = Path(__file__).parents[3] / "docs/operators.md"


@dataclass
class Row:
    name: str
    ours: float = float("inf")
    theirs: float = float("inf")
    runs_reference: bool = False

    @property
    def speed(self) -> float:
        return (self.theirs + CALL_MS) / (self.ours + CALL_MS)


def least_ms(call: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < FEWEST_RUNS or sum(times) < SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times) * 1e3


def agrees(got: Any, wanted: Any) -> bool:
    if got.shape != wanted.shape or wanted.dtype.kind not in "fiu":
        return bool(got.tolist() == wanted.tolist())
    if wanted.dtype.kind == "f":
        return bool(np.allclose(got, wanted, 0, TOLERANCE * float(np.abs(wanted).max(initial=0)), equal_nan=True))
    # A quantised result may be rounded the other way.
    return bool(np.allclose(got.astype(float), wanted, 0, 1 if wanted.dtype == np.uint8 else 0))


def measure(case: Case, folder: Path) -> Row:
    """The least time of each runtime, over rounds in which they take turns."""
    work = case.make()
    model = folder / "case.onnx"
    inputs = folder / "inputs.npz"
    onnx.save(work.model, model)
    np.savez(inputs, allow_pickle=False, **work.inputs)
    try:
        session = onnx_runtime(model, 1)
        wanted = session.run(None, work.inputs)[0]
    except Exception as refusal:
        raise CheckError(f"ONNX Runtime refuses it: {refusal}") from refusal
    got = run(model, work.inputs)[session.get_outputs()[0].name]
    if RANDOM.isdisjoint(case.operators) and not agrees(got, wanted):
        raise CheckError("the result is not ONNX Runtime's")

    flags = ["--inputs", str(inputs), "--threads", "1", "--seconds", str(SECONDS), "--json"]
    command = [os.environ["OARLOCK"], "bench", str(model), *flags]
    row = Row(case.name)
    for number in range(2 * ROUNDS):
        if number >= ROUNDS and row.speed >= CLIFF:
            break
        done = subprocess.run(
            command, capture_output=True, text=True, check=True, env=os.environ | {"OARLOCK_LOG": "info"}
        )
        row.ours = min(row.ours, json.loads(done.stdout)["min_ms"])
        row.runs_reference = "reference kernel" in done.stderr
        row.theirs = min(row.theirs, least_ms(lambda: session.run(None, work.inputs)))
    return row


def print_table(rows: list[Row]) -> None:
    print(
        "| Case | ONNX Runtime / Oarlock | Oarlock, ms | ONNX Runtime, ms | Reference kernel |\n|---|---|---|---|---|"
    )
    for row in sorted(rows, key=lambda row: row.speed):
        speed = f"{row.speed:.2f}" if row.speed >= CLIFF else f"**{row.speed:.2f}**"
        print(f"| {row.name} | {speed} | {row.ours:.3g} | {row.theirs:.3g} | {'yes' if row.runs_reference else ''} |")
    speeds = [row.speed for row in rows]
    print(
        f"\nOver {len(rows)} cases, the geometric mean is {statistics.geometric_mean(speeds):.2f} and the median"
        f" {statistics.median(speeds):.2f}. {sum(speed < 1 for speed in speeds)} are under 1, and"
        f" {sum(speed < CLIFF for speed in speeds)} under {CLIFF}."
        f" On {processor()}, with ONNX Runtime {onnxruntime.__version__}."
    )


def uncovered(cases: list[Case]) -> list[str]:
    """The imported operators that have neither a case nor a reason to lack one."""
    table = OPERATORS_PAGE.read_text().partition("### ONNX operators")[2].partition("\n## ")[0]
    covered = {operator for case in cases for operator in case.operators}
    covered.update(*(names.split() for names in WITHOUT_A_CASE.values()))
    return [name for name in re.findall(r"^\| (\S+) \| \d+ \|", table, re.MULTILINE) if name not in covered]


def main(patterns: list[str]) -> int:
    onnxruntime.set_default_logger_severity(4)
    cases = all_cases()
    chosen = [case for case in cases if not patterns or any(re.search(pattern, case.name) for pattern in patterns)]
    faults = [] if chosen else [f"No case has a name that matches {' or '.join(patterns)}."]
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for case in chosen:
            try:
                rows.append(measure(case, Path(folder)))
                print(f"{case.name}: {rows[-1].speed:.2f}", file=sys.stderr)
            except CheckError as failure:
                faults.append(f"{case.name} was not timed: {failure}")
    if rows:
        print_table(rows)
    if not patterns:
        print("\n| Operators without a case | Why |\n|---|---|")
        for reason, names in WITHOUT_A_CASE.items():
            print(f"| {', '.join(names.split())} | {reason} |")
    if missing := uncovered(cases):
        faults.append(f"These imported operators need a case in operator_cases/: {', '.join(missing)}.")
    for fault in faults:
        print(fault, file=sys.stderr)
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
