"""Measures pipelines beside plain threads, and checks that their memory is bounded and shared out."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.peers import processor
from shared.common import CheckError, Tensors
from shared.zoo import EXPORTED, ZOO, noise, text

ROUNDS = 3
TWO_STAGES = "--stages 2 --threads 1"
# Two ranks of this machine, on shared memory and loopback only.
MPIRUN = (
    "mpirun --allow-run-as-root --oversubscribe -H localhost:2 -n 2 --mca pml ob1 --mca btl self,vader"
    " --mca oob_tcp_if_include lo"
)
# A child's peak starts from its parent's size, so the parent is a bare interpreter. It leaves the peak in a file.
WATCH = """
import os, resource, subprocess, sys
status = subprocess.call(sys.argv[2:])
with open(os.path.join(sys.argv[1], os.environ.get("OMPI_COMM_WORLD_RANK", "0") + ".peak"), "w") as file:
    file.write(str(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss))
sys.exit(status)
"""


def bench(model: Path, inputs: Tensors, flags: str) -> tuple[float, list[float]]:
    """The median milliseconds of a batch, and each process's peak of resident MiB."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "inputs.npz")
        np.savez(path, allow_pickle=False, **inputs)
        launcher = MPIRUN.split() if "--transport mpi" in flags else []
        command = [os.environ["OARLOCK"], "bench", str(model), "--inputs", str(path), "--json", *flags.split()]
        watched = [*launcher, sys.executable, "-S", "-c", WATCH, folder, *command]
        done = subprocess.run(watched, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise CheckError(f"{flags}: exit {done.returncode}: {done.stderr.strip()}")
        peaks = [int(peak.read_text()) / 1024 for peak in sorted(Path(folder).glob("*.peak"))]
    return float(json.loads(done.stdout)["median_ms"]), peaks


def throughput(minilm: Path, vit: Path) -> None:
    random = np.random.default_rng(0)
    workloads = {
        "MiniLM, 1 x 16 tokens": (minilm, text(1, 16)(random), 1, 64),
        "MiniLM, 16 x 64 tokens": (minilm, text(16, 64)(random), 16, 4),
        "ViT, 4 images": (vit, noise(4, 3, 224, 224)(random), 4, 4),
    }
    print("| Milliseconds a batch | Micro-batches | 1 thread | 2 threads | 2 stages | 2 stages, streamed", end="")
    print(" | 2 ranks, streamed |\n|---|---|---|---|---|---|---|")
    for name, (model, inputs, parts, batches) in workloads.items():
        staged = f"{TWO_STAGES} --micro-batches {parts}"
        streamed = f"{staged} --batches {batches}"
        ways = ["--threads 1", "--threads 2", staged, streamed, f"{streamed} --transport mpi"]
        rounds = [[bench(model, inputs, f"{way} --seconds 1")[0] for way in ways] for _ in range(ROUNDS)]
        print(f"| {name} | {parts} | " + " | ".join(f"{time:.2f}" for time in np.min(rounds, axis=0)) + " |")


def flat_memory(minilm: Path) -> None:
    inputs = text(2, 32)(np.random.default_rng(0))
    print("\n| MiniLM batches streamed | Peak MiB, 2 stages | Peak MiB, rank 0 | Peak MiB, rank 1 |\n|---|---|---|---|")
    peaks = []
    for batches in (10, 100, 1000):
        flags = f"{TWO_STAGES} --micro-batches 2 --batches {batches} --seconds 0"
        peaks.append(bench(minilm, inputs, flags)[1] + bench(minilm, inputs, f"{flags} --transport mpi")[1])
        print(f"| {batches} | " + " | ".join(f"{peak:.1f}" for peak in peaks[-1]) + " |")
    # Keeping one tensor of each micro-batch would add 94 MiB to each stream.
    if (growth := float(np.max(np.subtract(peaks[-1], peaks[0])))) > 3:
        raise CheckError(f"memory grew by {growth:.1f} MiB with the number of batches")


def shared_memory(vit: Path) -> None:
    inputs = noise(2, 3, 224, 224)(np.random.default_rng(0))
    [whole] = bench(vit, inputs, "--threads 1 --seconds 0")[1]
    ranks = bench(vit, inputs, f"{TWO_STAGES} --micro-batches 2 --seconds 0 --transport mpi")[1]
    print(f"\n| ViT, 2 images | Peak MiB | Share |\n|---|---|---|\n| One process | {whole:.1f} | 100% |")
    for rank, peak in enumerate(ranks):
        print(f"| Rank {rank} of 2 | {peak:.1f} | {peak / whole:.0%} |")
    if len(ranks) != 2 or max(ranks) >= 0.65 * whole:
        raise CheckError("each of two ranks must peak under 65% of one process")


def main() -> None:
    minilm, vit = ZOO["minilm-16"].fetch(), EXPORTED["vit"].fetch()
    throughput(minilm, vit)
    flat_memory(minilm)
    shared_memory(vit)
    print(f"\nOn {processor()}.")


if __name__ == "__main__":
    main()
