"""Compares Oarlock with ONNX Runtime and ONNX's reference evaluator on random graphs.

Usage: differential.py [COUNT [FIRST_SEED]]. Where the two disagree, Oarlock must give one of their answers, and the
summary says which. Each graph is run again in the form that ONNX Runtime saves once it has optimised it. Graphs that
fail are kept in the cache folder, for `oarlock check`.
"""

import json
import shutil
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from pathlib import Path

import onnx
import onnxruntime
from onnx import numpy_helper

from conformance.random_graph import Graph, UnfitError, agree, magnitude, tolerance
from conformance.random_nodes import RECIPES
from conformance.saved_form import save_optimized
from shared.common import CACHE, oarlock

ROOT = CACHE / "differential"
FLAGS = (["--threads", "1"], ["--no-optimize"], ["--threads", "3", "--mode", "parallel"])
BATCH = 50
# One model, in a folder for each answer that would do: ONNX Runtime's, and the reference's if that is another.
Trial = list[Path]


def grow(seed: int) -> Graph:
    onnxruntime.set_default_logger_severity(4)
    graph = Graph(seed)
    length = graph.random.choice([1, 2, 4, 8])
    while len(graph.nodes) < length and graph.disputed is None:
        with suppress(UnfitError):
            graph.random.choice(RECIPES)(graph)
    return graph


def write(seed: int) -> list[Trial]:
    """The graph as it grew and, if ONNX Runtime takes it whole, as that saves it."""
    graph = grow(seed)
    model, inputs, outputs = graph.finish()
    answers = {"runtime": [value.array for value in outputs]}
    if graph.disputed is not None:
        answers["reference"] = answers["runtime"][: -len(graph.disputed)] + graph.disputed
    share = tolerance(max(value.rounding for value in graph.results))
    largest = max([0.1, *(magnitude(value.array) for value in outputs if value.array.dtype.kind == "f")])
    # What a no-data value reaches is huge, and is held to a share of its own size.
    tolerances = {"rtol": share if graph.no_data else 0, "atol": share * largest}

    def save(form: str, proto: onnx.ModelProto, peer: str) -> Path:
        folder = ROOT / f"{seed}-{form}-{graph.nodes[-1].op_type}-{peer}"
        data = folder / "test_data_set_0"
        data.mkdir(parents=True, exist_ok=True)
        onnx.save(proto, folder / "model.onnx")
        (folder / "data.json").write_text(json.dumps(tolerances))
        for kind, arrays in (("input", [value.array for value in inputs]), ("output", answers[peer])):
            for position, array in enumerate(arrays):
                onnx.save_tensor(numpy_helper.from_array(array), data / f"{kind}_{position}.pb")
        return folder

    trials = [[save("grown", model, peer) for peer in answers]]
    with tempfile.TemporaryDirectory() as scratch:
        saved = Path(scratch, "saved.onnx")
        try:
            session = save_optimized(trials[0][0] / "model.onnx", saved)
            results = session.run(None, {value.name: value.array for value in inputs})
        except Exception:
            return trials
        # Its optimiser may round to fewer bits, and makes mistakes. Only a form that keeps the answer is a fair test.
        if agree(results, answers["runtime"], share / 2):
            trials.append([save("saved", onnx.load(saved), peer) for peer in answers])
    return trials


def generate(seeds: range) -> list[Trial]:
    """The peers run in another process, since some graphs make them abort."""
    graphs: list[list[Trial]] = []
    while len(graphs) < len(seeds):
        try:
            with ProcessPoolExecutor(1) as process:
                for trials in process.map(write, seeds[len(graphs) :]):
                    graphs.append(trials)
        except BrokenProcessPool:
            print(f"skipped  {seeds[len(graphs)]}: a peer crashed")
            graphs.append([])
    return [trial for trials in graphs for trial in trials]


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
                sides[matched[0].name.split("-", 2)[2]] += 1
            for folder in folders:
                shutil.rmtree(folder)
    print("where the peers differ, Oarlock sides with:", ", ".join(f"{side} {n}" for side, n in sorted(sides.items())))
    print(f"random graphs: {passed} passed, {failed} failed; the peers differ on {sides.total()} of those that passed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
