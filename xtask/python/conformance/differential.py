"""Compares Oarlock with ONNX Runtime and ONNX's reference evaluator on random graphs.

Usage: differential.py [COUNT [FIRST_SEED]]. Where the two disagree, Oarlock must give one of their answers, and the
summary says which. Graphs that fail are kept in the cache folder, for `oarlock check`.
"""

import json
import shutil
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from pathlib import Path

import onnx
import onnxruntime
from onnx import numpy_helper

from conformance.random_graph import Array, Graph, UnfitError, magnitude, tolerance
from conformance.random_nodes import RECIPES
from shared.common import CACHE, oarlock

ROOT = CACHE / "differential"
FLAGS = (["--threads", "1"], ["--no-optimize"], ["--threads", "3", "--mode", "parallel"])
BATCH = 50


def grow(seed: int) -> Graph:
    onnxruntime.set_default_logger_severity(4)
    graph = Graph(seed)
    length = graph.random.choice([1, 2, 4, 8])
    while len(graph.nodes) < length and graph.disputed is None:
        with suppress(UnfitError):
            graph.random.choice(RECIPES)(graph)
    return graph


def write(seed: int) -> list[Path]:
    """A folder for each answer that would do: ONNX Runtime's, and the reference's if that is another."""
    graph = grow(seed)
    model, inputs, outputs = graph.finish()
    answers = {"runtime": [value.array for value in outputs]}
    if graph.disputed is not None:
        answers["reference"] = answers["runtime"][: -len(graph.disputed)] + graph.disputed
    share = tolerance(max(value.rounding for value in graph.results))
    largest = max([0.1, *(magnitude(value.array) for value in outputs if value.array.dtype.kind == "f")])

    def save(peer: str, expected: list[Array]) -> Path:
        folder = ROOT / f"{seed}-{graph.nodes[-1].op_type}-{peer}"
        data = folder / "test_data_set_0"
        data.mkdir(parents=True, exist_ok=True)
        onnx.save(model, folder / "model.onnx")
        (folder / "data.json").write_text(json.dumps({"rtol": 0, "atol": share * largest}))
        for kind, arrays in (("input", [value.array for value in inputs]), ("output", expected)):
            for position, array in enumerate(arrays):
                onnx.save_tensor(numpy_helper.from_array(array), data / f"{kind}_{position}.pb")
        return folder

    return [save(peer, expected) for peer, expected in answers.items()]


def generate(seeds: range) -> list[list[Path]]:
    """The peers run in another process, since some graphs make them abort."""
    graphs: list[list[Path]] = []
    while len(graphs) < len(seeds):
        try:
            with ProcessPoolExecutor(1) as process:
                for folders in process.map(write, seeds[len(graphs) :]):
                    graphs.append(folders)
        except BrokenProcessPool:
            print(f"skipped  {seeds[len(graphs)]}: a peer crashed")
            graphs.append([])
    return [folders for folders in graphs if folders]


def faults(folders: list[Path], flags: list[str]) -> dict[Path, str]:
    done = oarlock("check", "--json", *folders, *flags)
    if done.returncode in (0, 1) and done.stdout:
        cases = [case for case in json.loads(done.stdout)["cases"] if case["verdict"] != "passed"]
        return {Path(case["folder"]): f"{case['verdict']} with {' '.join(flags)}: {case['reason']}" for case in cases}
    if len(folders) == 1:
        return {folders[0]: f"crashed with {' '.join(flags)}: {done.stderr}"}
    return {path: fault for folder in folders for path, fault in faults([folder], flags).items()}


def main(count: int = 3000, first: int = 0) -> int:
    shutil.rmtree(ROOT, ignore_errors=True)
    passed, failed, sides = 0, 0, Counter[str]()
    for start in range(first, first + count, BATCH):
        graphs = generate(range(start, min(start + BATCH, first + count)))
        everything = [folder for folders in graphs for folder in folders]
        found = {folder: fault for flags in FLAGS[::-1] for folder, fault in faults(everything, flags).items()}
        for folders in graphs:
            matched = [folder for folder in folders if folder not in found]
            if not matched:
                failed += 1
                print(*(f"FAILED  {folder.name}: {' '.join(found[folder].split())}" for folder in folders), sep="\n")
                continue
            passed += 1
            if len(matched) < len(folders):
                sides[matched[0].name.split("-", 1)[1]] += 1
            for folder in folders:
                shutil.rmtree(folder)
    print("where the peers differ, Oarlock sides with:", ", ".join(f"{side} {n}" for side, n in sorted(sides.items())))
    print(f"random graphs: {passed} passed, {failed} failed; the peers differ on {sides.total()} of those that passed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
