"""Runs ONNX's own operator tests through `oarlock check`.

None may give a wrong answer, and exactly those in `refusals.txt` may be refused. `--update` rewrites that list.
"""

import json
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from shared.common import CACHE, oarlock

# These expect NumPy's random numbers, one JPEG decoder's bytes, or a pooling divisor that other runtimes reject too.
UNFAIR = re.compile(
    r"bernoulli|training_dropout(?!_zero_ratio)|decode_jpeg_|large_count_include_pad_is_1_ceil_mode_is_True"
)
# Cases that we fail, because their tolerances ask for one particular sequence of roundings. They are skipped by name.
ROUNDING = {
    r"test_dft_inverse(_opset19)?$": "it expects the 1.9e-7 that NumPy's complex64 FFT leaves for an exact 0",
    r"test_attention_4d_causal_fp16_expanded$": "it expects a softmax that rounds to f16 at each step, not once",
}
REFUSALS = Path(__file__).with_name("refusals.txt")
# Keeps each command line within every system's limit.
FOLDERS_PER_CALL = 100


def encode(value: Any, declared: onnx.ValueInfoProto) -> bytes:
    match declared.type.WhichOneof("value"):
        case "sequence_type":
            message: Any = numpy_helper.from_list(value, declared.name)
        case "optional_type":
            message = numpy_helper.from_optional(value, declared.name)
        case "map_type":
            message = numpy_helper.from_dict(value, declared.name)
        case _ if isinstance(value, onnx.TensorProto):
            message = value
        case _:
            message = numpy_helper.from_array(np.asarray(value), declared.name)
    return bytes(message.SerializeToString())


def generate() -> Path:
    """The folder of cases, which the onnx package can make but does not ship."""
    root = CACHE / f"node-tests-{onnx.__version__}"
    if root.exists():
        return root
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    draft = CACHE / "node-tests-draft"
    for case in cases:
        assert case.model is not None and case.data_sets is not None
        folder, graph = draft / case.name / "test_data_set_0", case.model.graph
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(case.model, folder.parent / "model.onnx")
        (folder.parent / "data.json").write_text(json.dumps({"rtol": case.rtol, "atol": case.atol}))
        inputs, outputs = case.data_sets[0]
        for kind, values, declared in (("input", inputs, graph.input), ("output", outputs, graph.output)):
            for position, value in enumerate(values):
                (folder / f"{kind}_{position}.pb").write_bytes(encode(value, declared[position]))
    return draft.rename(root)


def main() -> int:
    everything, folders = sorted(generate().iterdir()), []
    for folder in everything:
        reasons = [reason for pattern, reason in ROUNDING.items() if re.search(pattern, folder.name)]
        if UNFAIR.search(folder.name) or reasons:
            print(f"skipped  {folder.name}: {reasons[0] if reasons else 'no runtime can be expected to match it'}")
        else:
            folders.append(folder)
    cases = []
    for start in range(0, len(folders), FOLDERS_PER_CALL):
        done = oarlock("check", "--json", *folders[start : start + FOLDERS_PER_CALL])
        if done.returncode not in (0, 1) or not done.stdout:
            sys.exit(f"`oarlock check` ended with {done.returncode}, from {folders[start].name} on: {done.stderr}")
        cases += json.loads(done.stdout)["cases"]
    passed, wrong, refused = (
        {Path(case["folder"]).name: case["reason"] for case in cases if case["verdict"] == verdict}
        for verdict in ("passed", "wrong", "refused")
    )
    if sys.argv[1:] == ["--update"]:
        REFUSALS.write_text("".join(f"{name}\n" for name in refused))
    known = set(REFUSALS.read_text().split())
    faults = [f"WRONG    {name}: {reason}" for name, reason in wrong.items()]
    faults += [f"REFUSED  {name}: {reason}" for name, reason in refused.items() if name not in known]
    faults += [
        f"STALE    {name}: it is not refused, so take it out of {REFUSALS.name}"
        for name in sorted(known - set(refused))
    ]
    skipped = len(everything) - len(cases)
    print(
        *faults,
        f"operators: {len(passed)} passed, {len(wrong)} wrong, {len(refused)} refused, {skipped} skipped",
        sep="\n",
    )
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
