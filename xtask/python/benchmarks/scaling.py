"""Bounds the speed-up that each model's plan allows on many threads. It needs only one core, and measures no speed-up.

Each step is timed on one thread, and the plan for N threads says into how many chunks the step is then cut. If those
take equally long, they need `ceil(chunks / N)` rounds. The bound is the time of all steps over the time of all rounds.
"""

import json
import math
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.peers import processor
from shared.common import Tensors, on_inputs
from shared.zoo import EXPORTED, RERANKER, ZOO, Model

THREADS = [16, 64]
MODELS = {
    "vit": EXPORTED["vit"],
    "resnet50": EXPORTED["resnet50"],
    "reranker": RERANKER,
    **{name: ZOO[name] for name in ("minilm-128", "ocr-det", "ocr-rec")},
}

# A node's name, an operation and the type of its result. Plans for any number of threads agree on these.
Key = tuple[str, str, str]


def milliseconds(path: Path, inputs: Tensors) -> dict[Key, float]:
    """The time of each node's steps, in the quickest of several runs on one thread."""
    report = json.loads(on_inputs("bench", path, inputs, "--threads", 1, "--seconds", 1, "--by-operation", "--json"))
    return {(row["node"], row["operation"], row["result"]): row["ms"] for row in report["by_operation"]["nodes"]}


def key_of(step: dict[str, Any]) -> Key:
    return (step["nodes"][0] if step["nodes"] else "", step["operation"], step["result"])


def shares(path: Path, inputs: Tensors, threads: int) -> dict[Key, float]:
    """The share of each node's time that its busiest thread has, when steps run one at a time."""
    flags = ["--threads", threads, "--mode", "trace", "--steps", "--json"]
    found = defaultdict(list)
    for step in json.loads(on_inputs("inspect", path, inputs, *flags))["steps"]:
        found[key_of(step)].append(math.ceil(step["chunks"] / threads) / step["chunks"])
    return {key: max(each) for key, each in found.items()}


def worst_operation(times: dict[Key, float], busiest: dict[Key, float], threads: int) -> str:
    """The operation that loses most time against a perfect split."""
    lost: dict[str, float] = defaultdict(float)
    for key, time in times.items():
        lost[key[1]] += time * (busiest[key] - 1 / threads)
    return max(lost, key=lambda operation: lost[operation])


def row(name: str, model: Model) -> str:
    path = model.fetch()
    inputs = model.feeds()[0]
    times = milliseconds(path, inputs)
    total = sum(times.values())
    cells = [name]
    for threads in THREADS:
        busiest = shares(path, inputs, threads)
        bound = total / sum(time * busiest[key] for key, time in times.items())
        cells += [f"{bound:.1f}", f"`{worst_operation(times, busiest, threads)}`"]
    return f"| {' | '.join(cells)} |"


def main(names: Iterable[str]) -> None:
    columns = ["Model"]
    for threads in THREADS:
        columns += [f"Bound on {threads} threads", "Loses most in"]
    print(f"| {' | '.join(columns)} |")
    print("|---" * len(columns) + "|")
    for name in names:
        print(row(name, MODELS[name]), flush=True)
    print(
        f"\nThese are upper bounds on the speed-up, and not measurements of it. The steps were timed on {processor()}."
    )


if __name__ == "__main__":
    main(sys.argv[1:] or MODELS)
