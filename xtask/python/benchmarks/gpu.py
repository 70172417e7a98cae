"""gpu.py [suite] [bench] [--device PLACE]: tests the CUDA back end, and times it beside PyTorch under CUDA graphs.

It runs from the folder that `cargo xtask gpu-bundle` packs, with a Python that has torch, timm, transformers, onnx and
onnxscript. It needs no network: the models get seeded weights.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path(__file__).resolve().parent
SECONDS = 0.5
ROUNDS = 3
# As a share of the largest output, against PyTorch in f32 on the CPU.
TOLERANCES = {"f32": 1e-4, "tf32": 2e-2}
# Each way to run Oarlock: its streams, and whether it has cuDNN. The first is the default.
WAYS = {"Oarlock": (1, True), "On 3 streams": (3, True), "Without cuDNN": (1, False)}


def environment(**more: str) -> dict[str, str]:
    """With the libraries of NVIDIA's wheels on the loader's path, so that both sides use the same ones."""
    wheels = importlib.util.find_spec("nvidia")
    roots = (wheels and wheels.submodule_search_locations) or []
    folders = [str(folder) for root in roots for folder in sorted(Path(root).glob("*/lib"))]
    return os.environ | {"LD_LIBRARY_PATH": ":".join(filter(None, [*folders, os.getenv("LD_LIBRARY_PATH")]))} | more


def suite() -> bool:
    runs = [
        [str(HERE / program), "--ignored", "gpu_tests::", "cuda::"] for program in ("kernel-tests", "executor-tests")
    ]
    statuses = [subprocess.run(command, env=environment(), check=False).returncode for command in runs]
    return not any(statuses)


def models() -> dict[str, tuple[Any, Any]]:
    """Each model, which gives one tensor, and its input at batch 1."""
    import timm
    import torch
    import transformers

    class First(torch.nn.Module):  # type: ignore[misc]
        def __init__(self, inner: Any) -> None:
            super().__init__()
            self.inner = inner

        def forward(self, x: Any) -> Any:
            return self.inner(x)[0]

    torch.manual_seed(0)
    bert = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)
    vit, image = transformers.ViTConfig(num_labels=1000), torch.randn(1, 3, 224, 224)
    return {
        "MiniLM": (First(transformers.BertModel(bert, add_pooling_layer=False)), torch.randint(30000, (1, 128))),
        "ViT": (First(transformers.ViTForImageClassification(vit)), image),
        # By default each block's last scale is zero, which would hide the block's result.
        "ResNet-50": (timm.create_model("resnet50", zero_init_last=False), image),
    }


def graph_call(model: Any, x: Any, device: str, precision: str) -> Callable[[], None]:
    """One call from the host's memory to the host's memory, as `oarlock bench` times it."""
    import torch

    if device == "cpu":
        return lambda: model(x)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"
    torch.backends.cudnn.benchmark = True
    torch.cuda.set_device(device)
    model, source, slot = model.to(device), x.pin_memory(), x.to(device)
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            model(slot)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        result = model(slot)
    target = result.cpu().pin_memory()

    def call() -> None:
        slot.copy_(source, non_blocking=True)
        graph.replay()
        target.copy_(result, non_blocking=True)
        torch.cuda.synchronize()

    return call


def median_ms(call: Callable[[], None]) -> float:
    times: list[float] = []
    end = time.perf_counter() + SECONDS
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def oarlock(way: str, *arguments: object) -> str:
    streams, cudnn = WAYS[way]
    command = [str(word) for word in (HERE / "oarlock", *arguments, "--streams", streams)]
    settings = environment(OARLOCK_CUDNN=str(int(cudnn)))
    return subprocess.run(command, env=settings, stdout=subprocess.PIPE, text=True, check=True).stdout


def bench(device: str, folder: Path) -> bool:
    """Says whether every result was right. Each time is the best of some interleaved rounds."""
    import torch

    path, inputs, outputs = folder / "model.onnx", folder / "x.npy", folder / "y.npz"
    rows, all_right = [], True
    for name, (model, x) in models().items():
        torch.onnx.export(model.eval(), (x,), path, input_names=["x"], output_names=["y"], dynamo=True, verbose=False)
        np.save(inputs, x.numpy())
        torch.set_grad_enabled(False)
        wanted = model(x).numpy()
        for precision in ["f32"] if device == "cpu" else TOLERANCES:
            flags = [path, "--input", f"x={inputs}", "--device", device, "--precision", precision]
            peer, error = graph_call(model, x, device, precision), 0.0
            times: dict[str, list[float]] = {column: [] for column in [*WAYS, "PyTorch"]}
            for way in WAYS:
                oarlock(way, "run", *flags, "--outputs", outputs)
                with np.load(outputs) as got:
                    error = float(np.maximum(error, np.abs(got["y"] - wanted).max() / np.abs(wanted).max()))
            for _ in range(ROUNDS):
                times["PyTorch"].append(median_ms(peer))
                for way in WAYS:
                    report = oarlock(way, "bench", *flags, "--seconds", SECONDS, "--json")
                    times[way].append(json.loads(report)["median_ms"])
            is_right = error <= TOLERANCES[precision]
            all_right &= is_right
            best = [min(column) for column in times.values()]
            cells = " | ".join([*(f"{ms:.3f}" for ms in best), f"{best[-1] / best[0]:.2f}", f"{error:.1e}"])
            rows.append(f"| {name}, {precision} | {cells}{'' if is_right else ' WRONG'} |")
            print(rows[-1], file=sys.stderr, flush=True)
    print(f"\n| Milliseconds at batch 1 | {' | '.join(WAYS)} | PyTorch | PyTorch / Oarlock | Error |")
    print("|---" * (len(WAYS) + 4) + "|", *rows, sep="\n")
    machine = "the CPU, with no graphs" if device == "cpu" else torch.cuda.get_device_name(device)
    print(f"\nOn {machine}, with PyTorch {torch.__version__}.")
    return all_right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="suite, bench, or by default both")
    parser.add_argument("--device", default="cuda:0", help="for the benchmark: cuda:N, or cpu to try the script out")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        parts: dict[str, Callable[[], bool]] = {"suite": suite, "bench": lambda: bench(arguments.device, Path(folder))}
        if unknown := set(arguments.parts) - set(parts):
            parser.error(f"there is no part {unknown.pop()!r}")
        outcomes = {name: parts[name]() for name in arguments.parts or parts}
    print(", ".join(f"{name}: {'passed' if passed else 'FAILED'}" for name, passed in outcomes.items()))
    return int(not all(outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
