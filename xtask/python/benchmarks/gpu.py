"""gpu.py [suite] [bench]: tests the CUDA back end, and times it beside PyTorch under CUDA graphs.

It runs from the folder that `cargo xtask gpu-bundle` packs, with a Python that has torch, timm, transformers, onnx and
onnxscript. It needs no network: the models get seeded weights. Each part ends within eight minutes, goes on after a
failure, and saves a log of each of its jobs.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
SECONDS = 460
MODELS = ("MiniLM", "ResNet-50", "ViT")
TABLE_HEAD = (
    "| Milliseconds at batch 1 | Oarlock | On 3 streams | Without cuDNN | PyTorch | PyTorch / Oarlock | Error |\n"
    + "|---" * 7
    + "|"
)

Jobs = dict[str, list[str]]


def environment() -> dict[str, str]:
    """With the bundled packages, and with NVIDIA's libraries from pip for the test programs too."""
    wheels = importlib.util.find_spec("nvidia")
    folders = (wheels and wheels.submodule_search_locations) or []
    return {"OARLOCK_CUDA_PATH": os.pathsep.join(folders)} | os.environ | {"PYTHONPATH": str(HERE / "packages")}


def suite() -> Jobs:
    flags = ["-v", "-rs", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    return {
        "python": [sys.executable, "-m", "pytest", *flags, str(HERE / "python/tests")],
        # These count failed captures, and a test on another thread could spoil one.
        "executor": [str(HERE / "executor-tests"), "--ignored", "--test-threads=1", "cuda::"],
        "kernels": [str(HERE / "kernel-tests"), "--ignored", "gpu_tests::"],
    }


def bench(is_rehearsal: bool) -> Jobs:
    flags = ["--rehearse"] if is_rehearsal else []
    return {name: [sys.executable, "-u", str(HERE / "gpu_model.py"), name, *flags] for name in MODELS}


def run(jobs: Jobs, logs: Path) -> bool:
    """Gives each job an equal share of the time that is left, and says whether all have passed."""
    end = time.monotonic() + SECONDS
    outcomes = []
    for left, (name, command) in zip(range(len(jobs), 0, -1), jobs.items(), strict=True):
        start, path = time.monotonic(), logs / f"{name}.log"
        with path.open("w") as log:
            try:
                limit = (end - start) / left
                done = subprocess.run(command, env=environment(), stdout=log, stderr=log, timeout=limit, check=False)
                outcomes.append("FAILED" if done.returncode else "passed")
            except subprocess.TimeoutExpired:
                outcomes.append("TIMED OUT")
        print(f"{name}: {outcomes[-1]} in {time.monotonic() - start:.0f} s; see {path}", flush=True)
    return set(outcomes) == {"passed"}


def print_table(logs: Path) -> None:
    lines = [line for name in MODELS for line in (logs / f"{name}.log").read_text(errors="replace").splitlines()]
    rows = [line for line in lines if line.startswith("| ")]
    print("", TABLE_HEAD, *rows, "", *{line for line in lines if line.startswith("On ")}, sep="\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="suite, bench, or by default both")
    parser.add_argument("--logs", type=Path, default=HERE / "logs", help="the folder for the logs")
    parser.add_argument("--rehearse", action="store_true", help="on the stand-in: tiny models, and PyTorch on the CPU")
    arguments = parser.parse_args()
    parts = {"suite": suite(), "bench": bench(arguments.rehearse)}
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}")
    arguments.logs.mkdir(parents=True, exist_ok=True)
    outcomes = {name: run(parts[name], arguments.logs) for name in arguments.parts or parts}
    if "bench" in outcomes:
        print_table(arguments.logs)
    print(", ".join(f"{name}: {'passed' if passed else 'FAILED'}" for name, passed in outcomes.items()))
    return int(not all(outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
