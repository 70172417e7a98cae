"""Prints the table of docs/performance.md: each workload beside ONNX Runtime and OpenVINO, in interleaved rounds."""

import json
import platform
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime

from shared.common import Tensors, need, on_inputs
from shared.zoo import EXPORTED, ZOO, Model

ROUNDS = 5
SECONDS = 0.25
FEWEST_RUNS = 3
THREADS = (1, 2)
PEERS = ("ONNX Runtime", "OpenVINO")


def onnx_runtime(path: Path, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def openvino_call(path: Path, inputs: Tensors, threads: int, fixed: bool) -> Callable[[], object]:
    need("openvino", "--no-deps", "openvino==2026.5.1")
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]  # Keeps its converter's telemetry out.
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    if fixed:
        model.reshape({name: list(value.shape) for name, value in inputs.items()})
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    call = partial(request.infer, inputs, share_inputs=True, share_outputs=True)
    call()
    return call


def median_ms(call: Callable[[], object]) -> float:
    call()
    times: list[float] = []
    end = time.perf_counter() + SECONDS
    while len(times) < FEWEST_RUNS or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def bench(path: Path, inputs: Tensors, threads: int, *flags: str) -> Any:
    return json.loads(on_inputs("bench", path, inputs, "--threads", threads, "--seconds", SECONDS, "--json", *flags))


def race(path: Path, inputs: Tensors, threads: int, others: dict[str, Callable[[], float]]) -> dict[str, float]:
    """The best round of the command, of each peer, and of any other measurements."""
    engines: list[tuple[str, Callable[[], float]]] = [
        ("Oarlock", lambda: bench(path, inputs, threads)["median_ms"]),
        ("ONNX Runtime", partial(median_ms, partial(onnx_runtime(path, threads).run, None, inputs))),
    ]
    for fixed in (False, True):
        # It cannot compile every model both ways.
        with suppress(RuntimeError):
            engines.append(("OpenVINO", partial(median_ms, openvino_call(path, inputs, threads, fixed))))
    engines += others.items()
    best: dict[str, float] = {}
    for name, measure in engines * ROUNDS:
        # Lets the last engine's threads stop spinning.
        time.sleep(0.05)
        best[name] = min(measure(), best.get(name, float("inf")))
    return best


def processor() -> str:
    with suppress(OSError, KeyError):
        lines = [line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines()]
        fields = {key.strip(): value.strip() for key, _, value in lines}
        return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
    return platform.machine()


def print_table(models: dict[str, Model]) -> None:
    ratios, ceilings = [], []
    columns = ["Oarlock", *PEERS]
    print(f"| Milliseconds, 1 / 2 threads | {' | '.join(columns)} | Faster peer / Oarlock | GFLOP/s | GB/s |")
    print("|---" * (len(columns) + 4) + "|")
    for name, model in models.items():
        path, inputs = model.fetch(), model.feeds()[0]
        profile = bench(path, inputs, 1, "--by-operation")["by_operation"]
        ceilings.append(profile["ceilings"])
        results = [race(path, inputs, threads, {}) for threads in THREADS]
        row = [min(best.get(peer, float("inf")) for peer in PEERS) / best["Oarlock"] for best in results]
        ratios += row
        cells = [" / ".join(f"{best[key]:.3g}" if key in best else "fails" for best in results) for key in columns]
        cells.append(" / ".join(f"{ratio:.2f}" if ratio >= 1 else f"**{ratio:.2f}**" for ratio in row))
        for rate in ("gigaflops", "gigabytes_per_second"):
            amount = sum(operation[rate] * operation["ms"] for operation in profile["operations"])
            cells.append(f"{amount / results[0]['Oarlock']:.0f}")
        print(f"| {name} | {' | '.join(cells)} |")
    flops, bandwidth = (max(ceiling[rate] for ceiling in ceilings) for rate in ("gigaflops", "gigabytes_per_second"))
    print(f"| Geometric mean | | | | {statistics.geometric_mean(ratios):.2f} | | |")
    print(f"| Median | | | | {statistics.median(ratios):.2f} | | |")
    print(f"| One core's ceiling | | | | | {flops:.0f} | {bandwidth:.0f} |")
    print(f"\nOn {processor()}, with {ceilings[0]['instruction_set']}.")


if __name__ == "__main__":
    print_table(ZOO | EXPORTED)
