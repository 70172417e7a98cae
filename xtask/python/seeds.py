"""Writes the inputs that a fuzzing target starts from. Usage: seeds.py TARGET FOLDER."""

import io
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import paddle_tests
from common import CACHE
from differential import grow

LONGEST = 16384


def text() -> Iterator[bytes]:
    """The programs of the passes' tests and of the docs, and the one with every operation."""
    for path in Path("ir/tests/data").glob("*.oar"):
        yield path.read_bytes()
    for path in Path("ir/tests/passes").glob("*.txt"):
        for program in re.split(rb"^(?:==|--).*\n", path.read_bytes(), flags=re.MULTILINE):
            yield b"oarlock 1\n" + program.removeprefix(b"oarlock 1\n")
    for path in Path("docs").glob("*.md"):
        yield from re.findall(rb"```oar\n(.*?)```", path.read_bytes(), re.DOTALL)


def onnx() -> Iterator[bytes]:
    for seed in range(1500):
        yield grow(seed).finish()[0].SerializeToString()


def paddle() -> Iterator[bytes]:
    """The programs that `cargo xtask paddle` saves, each followed by its weights."""
    saved = CACHE / f"paddle-{paddle_tests.VERSION}"
    if not saved.exists():
        paddle_tests.main([])
    for graph in saved.glob("*/model.json"):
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
