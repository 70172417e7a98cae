"""Prints the tables of docs/performance.md for text generation with 4-bit SmolLM2-135M."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.generators import ENGINES, THREADS, empty_caches
from shared.common import need
from shared.zoo import MODELS, need_torch

CACHED = (128, 1024, 8000)
ROUNDS = 2
TEXTS = 1000
COMPARED_TOKENS = 400
SCRIPTS = Path(__file__).parents[1]


def exported(precision: str) -> Path:
    folder = MODELS / f"smollm2-135m-{precision}"
    if not folder.exists():
        need_torch()
        need("gguf", "--no-deps", "gguf==0.19.0")
        MODELS.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, SCRIPTS / "export_smollm.py", folder], check=True, stdout=sys.stderr)
    return folder


def measure(engine: str, folder: Path, cached: int) -> Any:
    command = [sys.executable, str(SCRIPTS / "benchmarks/generators.py"), engine, str(folder), str(cached)]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def bytes_a_second() -> float:
    """How fast all threads together read arrays that no cache holds."""
    arrays = [np.ones(64 << 20, np.int32) for _ in range(THREADS)]
    times = []
    with ThreadPoolExecutor(THREADS) as threads:
        for _ in range(10):
            begun = time.perf_counter()
            list(threads.map(np.max, arrays))
            times.append(time.perf_counter() - begun)
    return sum(array.nbytes for array in arrays) / min(times)


def print_costs(folder: Path) -> None:
    # llama.cpp's file holds little but the weights, in as few bytes as any of the engines.
    weight_bytes = (folder / "model.gguf").stat().st_size
    token_bytes = sum(cache.itemsize * cache.shape[1] * cache.shape[3] for cache in empty_caches(folder).values())
    rounds = {
        cached: [{engine: measure(engine, folder, cached) for engine in ENGINES} for _ in range(ROUNDS)]
        for cached in CACHED
    }
    # A child inherits the record of its parent's peak memory, so the large arrays come last.
    bandwidth = bytes_a_second()
    print(f"| Cached tokens | Cost | {' | '.join(ENGINES)} | Better peer / Oarlock | Memory's limit |")
    print("|---" * (len(ENGINES) + 4) + "|")
    for cached, results in rounds.items():
        limits = {"token": f"{(weight_bytes + cached * token_bytes) / bandwidth * 1e3:.3g}"}
        for cost, title in (("token", "A token, ms"), ("prompt", "Reading them, ms"), ("memory", "Peak MiB")):
            ours, *peers = (min(result[engine][cost] for result in results) for engine in ENGINES)
            cells = [f"{figure:.3g}" if figure < 1000 else f"{figure:,.0f}" for figure in (ours, *peers)]
            ratio = min(peers) / ours
            cells += [f"{ratio:.2f}" if ratio >= 1 else f"**{ratio:.2f}**", limits.get(cost, "")]
            print(f"| {cached:,} | {title} | {' | '.join(cells)} |")
    print(f"\n{THREADS} threads read {bandwidth / 1e9:.0f} GB/s.\n")


def print_memory_over_texts(folder: Path) -> None:
    start = ENGINES["Oarlock"](folder, 0)
    random = np.random.default_rng(0)
    print("| Texts so far | Resident MiB |\n|---|---|")
    for number in range(1, TEXTS + 1):
        step = start()
        step(random.integers(100, 20000, random.integers(1, 32)).tolist())
        for token in random.integers(100, 20000, 4).tolist():
            step([token])
        if number in (TEXTS // 10, TEXTS // 2, TEXTS):
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            print(f"| {number:,} | {pages * os.sysconf('SC_PAGE_SIZE') / 2**20:.0f} |")
    print()


def centered_logits(engine: str, folder: Path, tokens: list[int]) -> NDArray[np.float64]:
    step = ENGINES[engine](folder, len(tokens))()
    logits = np.array([step([token]).astype(np.float64) for token in tokens])
    return logits - logits.mean(axis=1, keepdims=True)  # type: ignore[no-any-return]


def log_chances(logits: NDArray[np.float64]) -> NDArray[np.float64]:
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))  # type: ignore[no-any-return]


def print_accuracy(folder: Path) -> None:
    from tokenizers import Tokenizer

    text = " ".join((SCRIPTS.parents[1] / "LICENSE-APACHE").read_text().split())
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids[:COMPARED_TOKENS]
    exact = centered_logits("onnxruntime-genai", exported("fp32"), tokens)
    wanted = log_chances(exact)
    print("| 4-bit weights on | Root mean square of the logits' errors | Mean KL divergence | Same likeliest token |")
    print("|---|---|---|---|")
    for engine in ("Oarlock", "onnxruntime-genai"):
        logits = centered_logits(engine, folder, tokens)
        error = np.sqrt(np.mean((logits - exact) ** 2))
        divergence = np.mean(np.sum(np.exp(wanted) * (wanted - log_chances(logits)), axis=1))
        same = np.mean(logits.argmax(axis=1) == exact.argmax(axis=1))
        print(f"| {engine} | {error:.4f} | {divergence:.4f} | {same:.1%} |")


def main() -> None:
    need("onnxruntime_genai", "--no-deps", "onnxruntime-genai==0.18.0")
    need("tokenizers", "tokenizers")
    # Built for this processor, since the ready-made builds leave out its widest instructions.
    os.environ["CMAKE_ARGS"] = "-DLLAVA_BUILD=OFF -DGGML_NATIVE=ON -DLLAMA_BUILD_COMMON=OFF"
    need("llama_cpp", "llama-cpp-python==0.3.38")
    folder = exported("int4")
    print_costs(folder)
    print_memory_over_texts(folder)
    print_accuracy(folder)


if __name__ == "__main__":
    main()
