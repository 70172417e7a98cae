"""Compares tiny decoders with ONNX Runtime, over a prompt and the steps that follow it. Arguments pick some by name.

Oarlock carries each model's state in a scope. ONNX Runtime is given its own outputs back.
"""

import fnmatch
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

import oarlock
from conformance.models import largest_error
from shared.common import CACHE, CheckError, Tensors, need, tally
from shared.decoders import FAMILIES, VOCABULARY, WINDOW

FOLDER = CACHE / "decoders"
SCRIPTS = Path(__file__).parents[1]

# As a share of an output's largest magnitude. Where a model lets the rows of its products be rounded to 8 bits, an
# element near a tie may
# round either way, which these seeded weights amplify.
EXACT_TOLERANCE = 1e-4
ROUNDED_TOLERANCE = 5e-2

# The size of a batch, and the new tokens of each run. ONNX Runtime takes a second prompt only for a batch of one.
TEXTS = [(1, [5, 1, 1, 1, 1, 4, 1, 1, 1, 1, 1, 1]), (3, [WINDOW + 3, 1, 1, 1]), (1, [40, 1, 1])]

MERGED = ["t5", "whisper"]

CHAT = SCRIPTS.parents[1] / "executor/examples/chat"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The second answer needs the first turn.
QUESTIONS = "What is the capital of France?\nWhich river flows through that city?\n"


def output_of(*command: str | Path, given: str = "") -> str:
    done = subprocess.run(command, input=given, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise CheckError(f"{' '.join(map(str, command))} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def run_exporter(*arguments: str | Path) -> None:
    need("torch", "torch==2.16.0")
    need("transformers", "transformers==5.27.1")
    need("onnxruntime_genai", "--no-deps", "onnxruntime-genai==0.18.0")
    FOLDER.mkdir(parents=True, exist_ok=True)
    output_of(sys.executable, *arguments)


def export(script: str, names: list[str]) -> None:
    if missing := [name for name in names if not (FOLDER / name).exists()]:
        run_exporter(SCRIPTS / script, FOLDER, *missing)


class Pair:
    """One model on both runtimes."""

    def __init__(self, path: Path, tolerance: float, optimize: bool) -> None:
        self.session = onnxruntime.InferenceSession(path)
        self.inputs = {value.name: value.shape for value in self.session.get_inputs()}
        self.outputs = [value.name for value in self.session.get_outputs()]
        # Optimum's merged decoders give the encoder's keys and values only in their first step.
        states = [name for name in self.inputs if name.startswith("past") and ".encoder." not in name]
        self.carry = {"present." + name.partition(".")[2]: name for name in states}
        self.executors = [oarlock.Executor(path, carry=self.carry, threads=n, optimize=optimize) for n in (1, 2)]
        self.tolerance = tolerance
        self.worst = 0.0

    def start(self, sizes: dict[str, int]) -> None:
        """Begins a text with a state of zeros. An axis that has no size here is empty."""
        shapes = {
            name: [sizes.get(axis, 0) if isinstance(axis, str) else axis for axis in self.inputs[name]]
            for name in self.carry.values()
        }
        self.state = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        self.scopes = [oarlock.Scope() for _ in self.executors]
        for scope in self.scopes:
            for name, zeros in self.state.items():
                scope[name] = zeros

    def step(self, inputs: Tensors) -> Tensors:
        """Compares one run's logits, and gives ONNX Runtime's outputs."""
        wanted = dict(zip(self.outputs, self.session.run(None, inputs | self.state), strict=True))
        self.state = {name: wanted[output] for output, name in self.carry.items()}
        pairs = zip(self.executors, self.scopes, strict=True)
        alone, shared = (executor.run(inputs, outputs=["logits"], scope=scope) for executor, scope in pairs)
        if alone["logits"].tobytes() != shared["logits"].tobytes():
            raise CheckError("one thread and two give different bits")
        if not (error := largest_error(alone, {"logits": wanted["logits"]})) <= self.tolerance:
            shapes = {name: array.shape for name, array in inputs.items()}
            raise CheckError(f"error {error:.1e}, where {self.tolerance:.0e} is allowed, on {shapes}")
        self.worst = max(self.worst, error)
        return wanted


def pairs_of(path: Path, tolerance: float) -> Iterator[Pair]:
    try:
        yield from (Pair(path, tolerance, optimize) for optimize in (True, False))
    except oarlock.Error as error:
        raise CheckError(str(error)) from None


def check_built(name: str) -> str:
    settings = json.loads((FOLDER / name / "genai_config.json").read_text())["model"]["decoder"]
    tolerance = EXACT_TOLERANCE if name.endswith(("-fp32", "-exact")) else ROUNDED_TOLERANCE
    worst = 0.0
    for pair in pairs_of(FOLDER / name / "model.onnx", tolerance):
        random = np.random.default_rng(0)
        for batch, steps in TEXTS:
            pair.start({"batch_size": batch, "kv_cache_dim": settings["head_size"], "past_sliding_length": WINDOW})
            for new, total in zip(steps, np.cumsum(steps), strict=True):
                inputs = {"input_ids": random.integers(0, VOCABULARY, (batch, new))}
                inputs["attention_mask"] = np.ones((batch, total), np.int64)
                if shape := pair.inputs.get("position_ids"):
                    repeats = (3, batch, 1) if len(shape) == 3 else (batch, 1)
                    inputs["position_ids"] = np.tile(np.arange(total - new, total), repeats)
                pair.step(inputs)
        worst = max(worst, pair.worst)
    return f"error {worst:.1e}"


def check_merged(name: str) -> str:
    """The first step takes the branch that has no cache, and makes the keys and values of the encoder's states."""
    batch, frames, worst = 2, 12, 0.0
    for pair in pairs_of(FOLDER / name / "decoder_model_merged.onnx", EXACT_TOLERANCE):
        random = np.random.default_rng(0)
        width = pair.inputs["encoder_hidden_states"][2]
        fixed: Tensors = {"encoder_hidden_states": random.standard_normal((batch, frames, width), np.float32)}
        if "encoder_attention_mask" in pair.inputs:
            fixed["encoder_attention_mask"] = (np.arange(frames) < [[frames], [7]]).astype(np.int64)
        crossed = [name for name in pair.inputs if ".encoder." in name]
        for name in crossed:
            _, heads, _, head_width = pair.inputs[name]
            fixed[name] = np.zeros((batch, heads, 0, head_width), np.float32)
        pair.start({"batch_size": batch})
        steps = [3, *[1] * 9]
        for new, total in zip(steps, np.cumsum(steps), strict=True):
            inputs = {"input_ids": random.integers(0, VOCABULARY, (batch, new))}
            inputs["use_cache_branch"] = np.array([total > new])
            if "cache_position" in pair.inputs:
                inputs["cache_position"] = np.arange(total - new, total)
            wanted = pair.step(inputs | fixed)
            if total == new:
                fixed |= {name: wanted[name.replace("past_key_values", "present")] for name in crossed}
        worst = max(worst, pair.worst)
    return f"error {worst:.1e}"


def check_chat() -> str:
    """Both examples, on the model that their README exports, always picking the likeliest token."""
    folder = FOLDER / "smollm2"
    if not (folder / "tokenizer.json").exists():
        flags = ["-m", CHAT_MODEL, "-o", str(folder), "-p", "int4", "-e", "cpu", "-c", str(FOLDER / "hub")]
        run_exporter("-m", "onnxruntime_genai.models.builder", *flags, "--extra_options", "hf_token=false")
    cargo = [os.environ.get("CARGO", "cargo"), "run", "--release", f"--manifest-path={CHAT / 'Cargo.toml'}", "--"]
    in_rust = output_of(*cargo, folder, "0", given=QUESTIONS)
    in_python = output_of(sys.executable, CHAT / "chat.py", folder, "0", given=QUESTIONS)
    if in_rust != in_python or "Paris" not in in_rust or "Seine" not in in_rust:
        raise CheckError(f"Rust answers {in_rust!r}, and Python {in_python!r}")
    return f"{in_rust!r:.200}"


def main(patterns: list[str]) -> int:
    def chosen(names: list[str]) -> list[str]:
        return [name for name in names if any(fnmatch.fnmatch(name, f"*{pattern}*") for pattern in patterns)]

    built = chosen([f"{name}-{variant}" for name, family in FAMILIES.items() for variant in family.variants])
    merged = chosen(MERGED)
    export("export_decoders.py", built)
    export("export_merged.py", merged)
    onnxruntime.set_default_logger_severity(3)
    checks = [(name, partial(check_built, name)) for name in built]
    checks += [(name, partial(check_merged, name)) for name in merged]
    return tally("decoders", [*checks, *((name, check_chat) for name in chosen(["chat"]))])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or [""]))
