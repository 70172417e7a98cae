"""Runs each kind of job at one size and at ten times that, to see that time and memory grow no faster."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks.peers import processor
from shared.common import CACHE, CheckError

ROUNDS = 3
# A child's peak starts from its parent's size, so the parent is a bare interpreter.
WATCH = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
sys.exit(status)
"""
# A job writes its files in the current folder. It gives the command's arguments, and the output `y` if it has one.
Job = tuple[str, Any]
X = np.linspace(-1, 1, 4, dtype=np.float32)


def floats(name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, None)


def run(model: str, x: Any = X) -> str:
    np.save("x.npy", x)
    return f"run {model} --input x=x.npy --outputs y.npy --threads 1"


def save(nodes: list[onnx.NodeProto], weights: Sequence[TensorProto] = (), **fields: Any) -> None:
    nodes[-1].output[0] = "y"
    graph = helper.make_graph(nodes, "scale", [floats("x")], [floats("y")], list(weights))
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("own", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, **fields), "model.onnx")


def value(number: int) -> str:
    return f"v{number}" if number else "x"


def chain(count: int) -> Job:
    """Each product has weights of its own, and shifts its operand by one place."""
    shift = np.roll(np.eye(4, dtype=np.float32), 1, axis=1)
    nodes = [helper.make_node("MatMul", [value(n), f"w{n}"], [value(n + 1)]) for n in range(count)]
    save(nodes, [numpy_helper.from_array(shift, f"w{n}") for n in range(count)])
    return run("model.onnx"), np.roll(X, count)


def wide(count: int) -> Job:
    nodes = [helper.make_node("Add", ["x", f"w{n}"], [f"sum{n}"]) for n in range(count)]
    nodes.append(helper.make_node("Concat", [node.output[0] for node in nodes], ["y"], axis=0))
    save(nodes, [numpy_helper.from_array(np.array(n, np.float32), f"w{n}") for n in range(count)])
    return run("model.onnx"), (np.arange(count, dtype=np.float32)[:, None] + X).ravel()


def branches(count: int) -> Job:
    def branch(operator: str, n: int) -> onnx.GraphProto:
        node = helper.make_node(operator, [value(n)], [f"{operator}{n}"])
        return helper.make_graph([node], operator, [], [floats(node.output[0])])

    nodes = [helper.make_node("ReduceMax", ["x"], ["most"]), helper.make_node("Cast", ["most"], ["is"], to=9)]
    for n in range(count):
        ways = {"then_branch": branch("Neg", n), "else_branch": branch("Abs", n)}
        nodes.append(helper.make_node("If", ["is"], [value(n + 1)], **ways))
    save(nodes)
    return run("model.onnx"), X * (-1) ** count


def functions(count: int) -> Job:
    body = [helper.make_node("Softmax", ["a"], ["b"]), helper.make_node("Log", ["b"], ["c"])]
    function = helper.make_function("own", "Own", ["a"], ["c"], body, [helper.make_opsetid("", 17)])
    nodes = [helper.make_node("Own", [value(n)], [value(n + 1)], domain="own") for n in range(count)]
    save(nodes, functions=[function])
    return run("model.onnx"), X - np.log(np.exp(X).sum())


def external(megabytes: int) -> Job:
    """Layers of 25 MB, each of which moves its operand's elements about."""
    random, width, weights = np.random.default_rng(0), 2500, []
    y = x = random.random((1, width), np.float32)
    with Path("weights").open("wb") as file:
        for n in range(megabytes // 25):
            layer = np.eye(width, dtype=np.float32)[random.permutation(width)]
            weights.append(TensorProto(name=f"w{n}", dims=layer.shape, data_type=1, data_location="EXTERNAL"))
            for key, entry in {"location": "weights", "offset": file.tell(), "length": layer.nbytes}.items():
                weights[-1].external_data.add(key=key, value=str(entry))
            file.write(layer.tobytes())
            y = y @ layer
    save([helper.make_node("MatMul", [value(n), f"w{n}"], [value(n + 1)]) for n in range(len(weights))], weights)
    return run("model.onnx", x), y


def paddle(count: int) -> Job:
    def operation(operator: str, number: int, **attributes: tuple[str, Any]) -> dict[str, Any]:
        return {
            "#": f"1.{operator}",
            "I": [{"%": number}] if number else [],
            "O": [{"%": number + 1, "TT": {"#": "0.t_dtensor", "D": [{"#": "0.t_f32"}, [4], "NCHW", [], 0]}}],
            "A": [{"N": key, "AT": {"#": f"0.a_{kind}", "D": data}} for key, (kind, data) in attributes.items()],
        }

    operations = [operation("data", 0, name=("str", "x"))]
    operations += [operation("softmax", n + 1, axis=("i32", -1)) for n in range(count)]
    operations.append(operation("fetch", count + 1, name=("str", "y"), col=("i32", 0)))
    region = {"#": "region_0", "blocks": [{"#": "block_0", "args": [], "ops": operations}]}
    model = {"base_code": {"magic": "pir", "version": 1}, "program": {"regions": [region]}}
    Path("model.json").write_text(json.dumps(model))
    return run("model.json"), np.full(4, 0.25)


def text(count: int) -> Job:
    lines = [f"%{value(n + 1)} = softmax %{value(n)} axis=0" for n in range(count)]
    Path("model.oar").write_text("\n".join(["oarlock 1", "input %x: f32[4]", *lines, f"output %{value(count)}"]))
    return run("model.oar"), np.full(4, 0.25)


def arrays(megabytes: int) -> Job:
    save([helper.make_node("Neg", ["x"], ["y"])])
    x = np.resize(X, (1000, megabytes * 250)).T
    np.savez_compressed("x.npz", x=x)
    return "run model.onnx --inputs x.npz --outputs y.npy --threads 1", -x


def table(count: int) -> Job:
    random = np.random.default_rng(0)
    rows = [f"{n},{n},{n + random.integers(1, 20)},{64 * random.integers(1, 1000)}" for n in range(count)]
    Path("buffers.csv").write_text("\n".join(["id,lower,upper,size", *rows]))
    return "pack buffers.csv --output packed.csv", None


JOBS: dict[str, tuple[Callable[[int], Job], int]] = {
    "ONNX, a chain of {} products": (chain, 10_000),
    "ONNX, {} sums into one Concat": (wide, 10_000),
    "ONNX, {} Ifs in a row": (branches, 2_000),
    "ONNX, {} calls of a function": (functions, 10_000),
    "ONNX, {} MB of external data": (external, 250),
    "Paddle, a chain of {} operations": (paddle, 10_000),
    "`.oar`, a chain of {} instructions": (text, 10_000),
    "`.npz`, {} MB, compressed and Fortran-ordered": (arrays, 25),
    "CSV, {} buffers to pack": (table, 10_000),
}


def measure(job: Callable[[int], Job], size: int) -> tuple[float, float]:
    """The least CPU seconds and the least peak of resident MiB, over runs whose result is right."""
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        os.chdir(folder)
        arguments, expected = job(size)
        command, usages = [sys.executable, "-S", "-c", WATCH, os.environ["OARLOCK"], *arguments.split()], []
        for _ in range(ROUNDS):
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            if done.returncode != 0:
                raise CheckError(f"{arguments}: exit {done.returncode}: {done.stderr.strip()}")
            usages.append([float(figure) for figure in done.stdout.split()])
        if expected is not None:
            np.testing.assert_allclose(np.load("y.npy"), expected, rtol=1e-5)
        os.chdir(CACHE)
    seconds, mebibytes = np.min(usages, axis=0)
    return seconds, mebibytes


def main() -> None:
    print("| Job | CPU seconds | Growth | Peak resident MiB | Growth |\n|---|---|---|---|---|")
    for name, (job, size) in JOBS.items():
        (time, memory), (more_time, more_memory) = measure(job, size), measure(job, 10 * size)
        cells = [name.format(f"{size:,} / {10 * size:,}"), f"{time:.2f} / {more_time:.2f}", f"{more_time / time:.1f}"]
        cells += [f"{memory:,.0f} / {more_memory:,.0f}", f"{more_memory / memory:.1f}"]
        print(f"| {' | '.join(cells)} |")
    print(f"\nOn {processor()}.")


if __name__ == "__main__":
    main()
