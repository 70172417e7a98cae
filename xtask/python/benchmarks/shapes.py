"""Races ONNX Runtime on work whose shapes keep changing, and measures what a new shape costs."""

import json
import os
import statistics
import subprocess
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benchmarks.peers import THREADS, onnx_runtime, processor
from shared.common import Tensors
from shared.zoo import CACHE_PARTS, EXPORTED, ZOO, phonemes, text, tokens

ROUNDS = 2


@dataclass(frozen=True)
class Work:
    model: Path
    calls: list[Tensors]
    feedback: dict[str, str] = field(default_factory=dict)
    """Inputs that are the last call's outputs, unless a call gives them."""


def on_oarlock(work: Work, threads: int) -> list[float]:
    calls = [
        {name: {"dtype": str(x.dtype), "shape": x.shape, "values": x.ravel().tolist()} for name, x in call.items()}
        for call in work.calls
    ]
    job = json.dumps({"model": str(work.model), "threads": threads, "feedback": work.feedback, "calls": calls})
    flags = ["--quiet", "--no-default-features", "--bench", "calls", "--", "--stdin"]
    command = [os.environ.get("CARGO", "cargo"), "bench", *flags]
    done = subprocess.run(command, input=job, stdout=subprocess.PIPE, text=True, check=True)
    return list(json.loads(done.stdout))


def on_onnx_runtime(work: Work, threads: int) -> list[float]:
    session, times = onnx_runtime(work.model, threads), []
    names = [output.name for output in session.get_outputs()]
    last: Tensors = {}
    for call in work.calls:
        inputs = {name: last[output] for name, output in work.feedback.items() if name not in call} | call
        start = time.perf_counter()
        outputs = session.run(None, inputs)
        times.append((time.perf_counter() - start) * 1e3)
        last = dict(zip(names, outputs, strict=True))
    return times


def workloads() -> dict[str, Work]:
    random = np.random.default_rng(0)
    feedback = {f"past.{part}": f"present.{part}" for part in CACHE_PARTS}
    steps = [
        {name: value for name, value in tokens(1, step)(random).items() if step == 0 or name not in feedback}
        for step in range(256)
    ]
    return {
        "256 distilgpt2 steps": Work(EXPORTED["gpt2-step"].fetch(), steps, feedback),
        "50 Piper sentences": Work(ZOO["piper"].fetch(), [phonemes(10 + n)(random) for n in range(50)]),
        "MiniLM on 100 mixed lengths": Work(
            ZOO["minilm-16"].fetch(), [text(1, int(length))(random) for length in random.integers(4, 160, 100)]
        ),
    }


def new_against_repeated() -> None:
    """Each length runs twice in a row, so the machine's noise is much the same for both."""
    random = np.random.default_rng(0)
    lengths = [int(length) for length in random.permutation(np.arange(1, 129))]
    times = on_oarlock(Work(ZOO["minilm-16"].fetch(), [text(1, n)(random) for n in lengths for _ in range(2)]), 1)
    ratios = {length: new / again for length, new, again in zip(lengths, times[::2], times[1::2], strict=True)}
    print("\n| MiniLM's tokens | New length / repeated length, median |\n|---|---|")
    for first, last in ((1, 16), (17, 64), (65, 128)):
        print(f"| {first} to {last} | {statistics.median(ratios[n] for n in range(first, last + 1)):.3f} |")


def main() -> None:
    print("| Seconds in all, 1 / 2 threads | Oarlock | ONNX Runtime | ONNX Runtime / Oarlock |\n|---|---|---|---|")
    for name, work in workloads().items():
        best = []
        for threads in THREADS:
            rounds = [[engine(work, threads) for engine in (on_oarlock, on_onnx_runtime)] for _ in range(ROUNDS)]
            best.append(np.min(rounds, axis=0).sum(axis=1) / 1e3)
        cells = [[ours for ours, _ in best], [theirs for _, theirs in best], [theirs / ours for ours, theirs in best]]
        print(f"| {name} | " + " | ".join(" / ".join(f"{x:.2f}" for x in cell) for cell in cells) + " |")
    new_against_repeated()
    print(f"\nOn {processor()}.")


if __name__ == "__main__":
    main()
