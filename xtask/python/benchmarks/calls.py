"""Prints the tables of docs/performance.md on calls from Python. Arguments pick rows: `tiny`, or a workload's name."""

import statistics
import sys
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from onnx import parser

import oarlock
import oarlock.onnxruntime
from benchmarks.peers import ROUNDS, THREADS, median_ms, onnx_runtime, processor, race
from shared.zoo import EXPORTED, ZOO

TINY = '<ir_version: 10, opset_import: ["" : 21]> tiny (float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }'
CALLS = 5000


def drop_in(path: Path, threads: int) -> oarlock.onnxruntime.InferenceSession:
    options = oarlock.onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return oarlock.onnxruntime.InferenceSession(path, options)


def tiny(path: Path, threads: int) -> dict[str, float]:
    """Microseconds for a call, in each way's best round."""
    ours, theirs = drop_in(path, threads), onnx_runtime(path, threads)
    inputs = {"a": np.ones(4, np.float32), "b": np.ones(4, np.float32)}
    calls: dict[str, Callable[[], object]] = {
        "`Executor.run`": partial(oarlock.Executor(path, threads=threads).run, inputs),
        "The drop-in, all outputs": partial(ours.run, None, inputs),
        "The drop-in, a named output": partial(ours.run, ["y"], inputs),
        "ONNX Runtime, all outputs": partial(theirs.run, None, inputs),
        "ONNX Runtime, a named output": partial(theirs.run, ["y"], inputs),
    }
    rounds = [[timeit.timeit(call, number=CALLS) / CALLS * 1e6 for call in calls.values()] for _ in range(4 * ROUNDS)]
    return dict(zip(calls, np.min(rounds, axis=0).tolist(), strict=True))


def report_tiny() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tiny.onnx")
        path.write_bytes(parser.parse_model(TINY).SerializeToString())
        results = [tiny(path, threads) for threads in THREADS]
    print("| A call that adds four numbers | Microseconds, 1 / 2 threads |\n|---|---|")
    for way in results[0]:
        print(f"| {way} | {' / '.join(f'{best[way]:.2f}' for best in results)} |")
    print()


def report_workloads(names: list[str]) -> None:
    print("| 1 / 2 threads | The drop-in, ms | The command, ms | Faster peer / drop-in | Faster peer / command |")
    print("|---" * 5 + "|")
    ratios: dict[str, list[float]] = {"drop-in": [], "Oarlock": []}
    for name in names:
        model = (ZOO | EXPORTED)[name]
        path, inputs, results = model.fetch(), model.feeds()[0], []
        for threads in THREADS:
            call = partial(drop_in(path, threads).run, None, inputs)
            results.append(race(path, inputs, threads, {"drop-in": partial(median_ms, call)}))
        cells = [" / ".join(f"{best[way]:.3g}" for best in results) for way in ratios]
        for way, so_far in ratios.items():
            row = [min(best["ONNX Runtime"], best.get("OpenVINO", np.inf)) / best[way] for best in results]
            cells.append(" / ".join(f"{ratio:.2f}" for ratio in row))
            so_far += row
        print(f"| {name} | {' | '.join(cells)} |")
    print(
        f"| Geometric mean | | | {' | '.join(f'{statistics.geometric_mean(row):.2f}' for row in ratios.values())} |\n"
    )


def main(names: list[str]) -> None:
    if "tiny" in names:
        report_tiny()
    if workloads := [name for name in names if name != "tiny"]:
        report_workloads(workloads)
    print(f"On {processor()}.")


if __name__ == "__main__":
    main(sys.argv[1:] or ["tiny", *ZOO, *EXPORTED])
