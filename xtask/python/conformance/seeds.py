"""Writes the inputs that a fuzzing target starts from. Usage: seeds.py TARGET FOLDER."""

import io
import itertools
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from onnx import parser

from conformance import graph_tests, microsoft_tests, ml_tests, paddle_tests, runtime_tests
from conformance.differential import grow

LONGEST = 16384


def each_instruction(program: str) -> Iterator[bytes]:
    """For each statement that defines values, a program of only it and what it depends on."""
    needs: dict[str, set[int]] = {}
    statements = re.split(r"\n(?=[^\s}])", program)
    for number, statement in enumerate(statements):
        used = re.findall(r"%\w+", statement)
        lines = {number}.union(*(needs.get(name, ()) for name in used))
        defined = [name for name in used if name not in needs]
        needs |= dict.fromkeys(defined, lines)
        if defined:
            body = "\n".join(statements[line] for line in sorted(lines))
            yield f"oarlock 2\n{body}\noutput {defined[0]}\nend\n".encode()


def text() -> Iterator[bytes]:
    """The programs of the passes' tests and of the docs, and the one with every operation, whole and in parts."""
    for path in Path("ir/tests/data").glob("*.oar"):
        yield path.read_bytes()
        yield from each_instruction(path.read_text("utf-8"))
    for path in Path("ir/tests/passes").glob("*.txt"):
        for program in re.split(rb"^(?:==|--).*\n", path.read_bytes(), flags=re.MULTILINE):
            yield b"oarlock 2\n" + program + b"end\n"
    for path in Path("docs").glob("*.md"):
        yield from re.findall(rb"```oar\n(.*?)```", path.read_bytes(), re.DOTALL)


def random_graph(seed: int) -> bytes:
    return bytes(grow(seed).finish()[0].SerializeToString())


def random_graphs() -> Iterator[bytes]:
    """The peers run in another process, since some graphs make them abort."""
    seeds = list(range(1000))
    while seeds:
        with suppress(BrokenProcessPool), ProcessPoolExecutor(1) as process:
            for model in process.map(random_graph, seeds):
                del seeds[0]
                yield model
        del seeds[:1]


def tested_graphs() -> Iterator[bytes]:
    """The models of the comparisons with ONNX Runtime."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "case.onnx")
        for number, (_, nodes, inputs, opset) in enumerate(graph_tests.cases()):
            graph_tests.save(path, nodes, {name: np.asarray(x) for name, x in inputs.items()}, opset, number % 2 == 0)
            yield path.read_bytes()
        for case in [*microsoft_tests.cases(), *runtime_tests.cases(), *ml_tests.cases()]:
            case.save(path)
            yield path.read_bytes()


def listed_graphs() -> Iterator[bytes]:
    types = {"f": "float", "b": "bool", "u": "uint8", "h": "float16"}
    for paragraph in Path("xtask/fuzz/seeds.txt").read_text().split("\n\n")[1:]:
        opset, nodes = paragraph.split(" ", 1)
        inputs, constants = [], []
        for kind, sizes in sorted(set(re.findall(r"\b([fbuhin])(\d[\dx]*|(?<=[fbuh]))(?=[,)])", nodes))):
            name, listed = kind + sizes, sizes.replace("x", ",")
            if re.search(rf"\b{name}(, \w+)* =", nodes):
                continue
            if kind in types:
                inputs.append(f"{types[kind]}{f'[{listed}]' if listed else ''} {name}")
            else:
                shape = [sizes.count("x") + 1] if kind == "i" else ""
                constants.append(f"int64{shape} {name} = {{{listed}}}")
        header = f'<ir_version: 9, opset_import: ["": {opset}]> seed ({", ".join(inputs)}) => (y)'
        yield parser.parse_model(f"{header} <{', '.join(constants)}> {{ {nodes} }}").SerializeToString()


def onnx() -> Iterator[bytes]:
    return itertools.chain(listed_graphs(), tested_graphs(), random_graphs())


def paddle() -> Iterator[bytes]:
    """The programs that `cargo xtask paddle` saves, each followed by its weights."""
    for _, case in paddle_tests.cases():
        if not (graph := paddle_tests.path_of(case)).exists():
            paddle_tests.save(case, graph)
        yield b"".join(path.read_bytes() for path in (graph, graph.with_suffix(".pdiparams")) if path.exists())


def arrays() -> Iterator[bytes]:
    savers: list[Callable[..., None]] = [np.save, lambda file, x: np.savez(file, x=x), np.savez_compressed]
    for dtype in ("<i4", ">i8", "u1", "<f2", ">f4", "?", "<U3", "S2", "i2,f4"):
        whole: Any = np.arange(12).astype(dtype).reshape(2, 3, 2)
        for array in (whole, whole.T, whole[0, 0, 0], whole[:0]):
            for save in savers:
                save(file := io.BytesIO(), array)
                yield file.getvalue()


def csv() -> Iterator[bytes]:
    table = 'id,lower,upper,size,alignment\na,0,3,8,1\n"b, c",2,5,16,4\nd,-1,9,4.0,2\ne,4,9223372036854775807,7,\n'
    for delimiter in ",;\t|":
        for encoding in ("utf-8", "utf-8-sig", "utf-16"):
            yield table.replace(",", delimiter).encode(encoding)


def main(target: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    seeds = {"text": text, "onnx": onnx, "paddle": paddle, "arrays": arrays, "csv": csv}[target]()
    for number, seed in enumerate(seed for seed in seeds if len(seed) <= LONGEST):
        (folder / f"seed-{number}").write_bytes(seed)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
