"""Saves small programs with Paddle, and compares Oarlock's results, optimised and not, with Paddle Inference's.

Arguments are patterns, of which a case's `family/name` must match one.
"""

import hashlib
import os
import re
import shutil
import sys
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from shared.common import BOTH_WAYS, CACHE, CheckError, Tensors, need, run, tally

if TYPE_CHECKING:
    from conformance.paddle_cases import Case

VERSION = "3.3.1"
TOLERANCE = 1e-4


def weight(name: str, shape: list[int], random: np.random.Generator) -> Any:
    """Values that differ for every parameter, and keep activations in a useful range."""
    if len(shape) > 1:
        return random.standard_normal(shape) * np.sqrt(1.5 / (shape[0] if len(shape) == 2 else np.prod(shape[1:])))
    is_scale_or_variance = "norm" in name and name.endswith((".w_0", ".w_2"))
    return random.uniform(0.8, 1.2, shape) if is_scale_or_variance else random.standard_normal(shape) / 10


def save(case: "Case", model: Path) -> Tensors:
    """Also returns the layer's own results, if the case asks for those."""
    import paddle

    class Traced(paddle.nn.Layer):  # type: ignore[misc]
        def forward(self, x0: Any, x1: Any = None, x2: Any = None) -> Any:
            return case.program(*[x0, x1, x2][: len(case.inputs)])

    if isinstance(case.program, partial):
        layer = case.program()
    else:
        # Paddle would look for the function's source, which it cannot tell from others on the same line.
        paddle.jit.not_to_static(case.program)
        layer = Traced()
    random = np.random.default_rng(0)
    for parameter in layer.parameters():
        parameter.set_value(weight(parameter.name, list(parameter.shape), random).astype(np.float32))
    layer.eval()
    results = layer(*(paddle.to_tensor(one.array) for one in case.inputs)) if case.eager else []
    inputs = [
        paddle.static.InputSpec(one.declared, str(one.array.dtype), f"x{position}")
        for position, one in enumerate(case.inputs)
    ]
    paddle.jit.save(paddle.jit.to_static(layer, input_spec=inputs, full_graph=True), str(model.with_suffix("")))
    return {f"fetch_name_{place}": one.numpy() for place, one in enumerate(paddle.utils.flatten(results))}


def reference(model: Path, inputs: Tensors) -> Tensors:
    """What Paddle Inference computes with its optimiser off."""
    from paddle import inference

    weights = model.with_suffix(".pdiparams")
    config = inference.Config(str(model), str(weights) if weights.exists() else "")
    config.disable_gpu()
    config.disable_glog_info()
    config.disable_onednn()
    config.switch_ir_optim(False)
    predictor = inference.create_predictor(config)
    for name in predictor.get_input_names():
        predictor.get_input_handle(name).copy_from_cpu(inputs[name])
    predictor.run()
    return {name: predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()}


def compare(got: Tensors, wanted: Tensors) -> None:
    ours, theirs = ({name: (array.dtype, array.shape) for name, array in side.items()} for side in (got, wanted))
    if ours != theirs:
        raise CheckError(f"the outputs differ in {sorted(ours.items() ^ theirs.items(), key=str)}")
    for name, array in wanted.items():
        if array.dtype.kind == "f":
            largest = np.abs(array[np.isfinite(array)]).max(initial=0)
            same = np.isclose(got[name], array, 0, TOLERANCE * largest, equal_nan=True)
        else:
            same = got[name] == array
        if not same.all():
            raise CheckError(f"{name} has {got[name][~same][:4]} for {array[~same][:4]}")


def path_of(case: "Case") -> Path:
    shapes = [(one.declared, one.array.shape, one.array.dtype) for one in case.inputs]
    return CACHE / f"paddle-{VERSION}" / hashlib.sha256(f"{case.name}{shapes}".encode()).hexdigest()[:16] / "model.json"


def check(case: "Case") -> None:
    model = path_of(case)
    inputs = {f"x{position}": one.array for position, one in enumerate(case.inputs)}
    shutil.rmtree(model.parent, ignore_errors=True)
    wanted = save(case, model)
    for flags in BOTH_WAYS:
        try:
            got = run(model, inputs, *flags)
        except CheckError as failure:
            if case.refusal is None or case.refusal not in str(failure):
                raise
            return
        if case.refusal is not None:
            raise CheckError("it ran, and should have been refused")
        wanted = wanted or reference(model, inputs)
        compare(got, wanted)


def cases() -> Iterator[tuple[str, "Case"]]:
    need("paddle", f"paddlepaddle=={VERSION}", "setuptools")
    os.environ.setdefault("GLOG_minloglevel", "2")
    warnings.simplefilter("ignore")
    from conformance.paddle_cases import FAMILIES

    return ((f"{family.__name__}/{case.name}", case) for family in FAMILIES for case in family())


def main(patterns: list[str]) -> int:
    chosen = ((name, case) for name, case in cases() if any(re.search(pattern, name) for pattern in patterns or [""]))
    return tally("paddle", ((name, partial(check, case)) for name, case in chosen))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
