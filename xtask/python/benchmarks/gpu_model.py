"""gpu_model.py NAME [--rehearse]: checks one model on GPU 0 in each precision, and prints its rows for gpu.py."""

import copy
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import transformers

import oarlock

IS_REHEARSAL = "--rehearse" in sys.argv
SECONDS = 0.0 if IS_REHEARSAL else 0.3
ROUNDS = 1 if IS_REHEARSAL else 3
# As a share of the largest output, against PyTorch in f32 on the CPU.
TOLERANCES = {"f32": 1e-4, "tf32": 2e-2, "f16": 2e-2}
# Each way to run Oarlock: its streams, and whether it has cuDNN. The first is the default.
WAYS = [(1, True), (3, True), (1, False)]


class First(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, inner: Any) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: Any) -> Any:
        return self.inner(x)[0]


def make_model(name: str) -> tuple[Any, Any]:
    """The model, which gives one tensor, and its input at batch 1."""
    torch.manual_seed(0)
    side, tokens = (32, 8) if IS_REHEARSAL else (224, 128)
    image = torch.randn(1, 3, side, side)
    if name == "MiniLM":
        sizes = {"hidden_size": 384, "num_attention_heads": 12, "intermediate_size": 1536}
        bert = transformers.BertConfig(num_hidden_layers=1 if IS_REHEARSAL else 6, **sizes)
        return First(transformers.BertModel(bert, add_pooling_layer=False)), torch.randint(30000, (1, tokens))
    if name == "ViT":
        vit = transformers.ViTConfig(num_labels=1000, image_size=side, num_hidden_layers=1 if IS_REHEARSAL else 12)
        return First(transformers.ViTForImageClassification(vit)), image
    # By default each block's last scale is zero, which would hide the block's result.
    return timm.create_model("resnet10t" if IS_REHEARSAL else "resnet50", zero_init_last=False), image


def graph_call(model: Any, x: Any, precision: str) -> Callable[[], object]:
    """One call from the host's memory to the host's memory."""
    if IS_REHEARSAL:
        return partial(model, x)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"
    torch.backends.cudnn.benchmark = True
    model, source, slot = copy.deepcopy(model).cuda(), x.pin_memory(), x.cuda()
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


def median_ms(call: Callable[[], object]) -> float:
    times: list[float] = []
    end = time.perf_counter() + SECONDS
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def open_executor(path: Path, precision: str, streams: int, has_cudnn: bool) -> oarlock.Executor:
    os.environ["OARLOCK_CUDNN"] = str(int(has_cudnn))
    return oarlock.Executor(path, device="cuda:0", precision="tf32" if precision == "tf32" else "f32", streams=streams)


def fallbacks(executor: oarlock.Executor, has_cudnn: bool) -> set[str]:
    """Whatever makes its time that of something other than its column says."""
    counts = dict(executor.statistics().device)
    counts["no_graph"] = not counts.pop("graphs_captured")
    if not has_cudnn:
        del counts["convolutions_without_cudnn"]
    return {name for name, count in counts.items() if count}


def measure(name: str, model: Any, x: Any, precision: str, folder: Path) -> bool:
    """Prints a row, and says whether all was well. Each time is the best of some interleaved rounds."""
    wanted = model(x).numpy()
    path = folder / "f32.onnx"
    if precision == "f16":
        model, x, path = copy.deepcopy(model).half(), x.half() if x.is_floating_point() else x, folder / "f16.onnx"
    if not path.exists():
        torch.onnx.export(model, (x,), path, input_names=["x"], output_names=["y"], dynamo=True, verbose=False)
    inputs = {"x": x.numpy()}
    executors = [open_executor(path, precision, *way) for way in WAYS]
    # The second run captures a graph, and the third is like all later ones.
    results = [executor.run(inputs)["y"] for executor in executors for _ in range(3)]
    error = float(np.abs(np.array(results, np.float32) - wanted).max() / np.abs(wanted).max())
    calls: list[Callable[[], object]] = [partial(executor.run, inputs) for executor in executors]
    calls.append(graph_call(model, x, precision))
    best = np.min([[median_ms(call) for call in calls] for _ in range(ROUNDS)], axis=0)

    faults = {fault for executor, way in zip(executors, WAYS, strict=True) for fault in fallbacks(executor, way[1])}
    if not error <= TOLERANCES[precision]:
        faults.add("WRONG")
    cells = [*(f"{ms:.3f}" for ms in best), f"{best[-1] / best[0]:.2f}", " ".join([f"{error:.1e}", *sorted(faults)])]
    print(f"| {name}, {precision} | {' | '.join(cells)} |")
    return not faults


def main(name: str) -> int:
    machine = "a stand-in, so that no time means anything" if IS_REHEARSAL else torch.cuda.get_device_name(0)
    print(f"On {machine}, with PyTorch {torch.__version__}.")
    torch.set_grad_enabled(False)
    model, x = make_model(name)
    is_well = True
    with tempfile.TemporaryDirectory() as folder:
        for precision in TOLERANCES:
            try:
                is_well &= measure(name, model.eval(), x, precision, Path(folder))
            except (oarlock.Error, RuntimeError):
                traceback.print_exc()
                is_well = False
    return int(not is_well)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
