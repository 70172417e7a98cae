"""generators.py ENGINE FOLDER CACHED: reads a text of that many tokens, generates some more, and prints the costs.

Each engine is measured in a process of its own, and imported only there, so that the process's memory is its own.
"""

import json
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

THREADS = 2
GENERATED = 32
# A text is read in pieces of this many tokens, which is llama.cpp's own choice.
PIECE = 512

Step = Callable[[list[int]], NDArray[np.float32]]
"""Takes the next tokens of a text, and gives the logits of the one that follows."""
Start = Callable[[], Step]
"""Begins a text."""


def empty_caches(folder: Path) -> dict[str, NDArray[np.float32]]:
    """By the names that follow `present.` and `past_key_values.`."""
    decoder = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
    empty = np.zeros((1, decoder["num_key_value_heads"], 0, decoder["head_size"]), np.float32)
    return {f"{layer}.{part}": empty for layer in range(decoder["num_hidden_layers"]) for part in ("key", "value")}


def on_oarlock(folder: Path, _: int) -> Start:
    import oarlock

    caches = empty_caches(folder)
    carry = {f"present.{name}": f"past_key_values.{name}" for name in caches}
    executor = oarlock.Executor(folder / "model.onnx", threads=THREADS, carry=carry)

    def start() -> Step:
        scope = oarlock.Scope()
        for name, cache in caches.items():
            scope[f"past_key_values.{name}"] = cache
        length = 0

        def step(tokens: list[int]) -> Any:
            nonlocal length
            length += len(tokens)
            inputs = {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, length), np.int64)}
            return np.asarray(executor.run(inputs, outputs=["logits"], scope=scope)["logits"])[0, -1]

        return step

    return start


def on_genai(folder: Path, longest: int) -> Start:
    import onnxruntime_genai as genai

    config = genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": THREADS}}}}))
    model = genai.Model(config)

    def start() -> Step:
        settings = genai.GeneratorParams(model)
        settings.set_search_options(max_length=longest + 1, do_sample=False)
        generator = genai.Generator(model, settings)

        def step(tokens: list[int]) -> Any:
            generator.append_tokens(np.array([tokens], np.int32))
            return generator.get_logits()[0, -1]

        return step

    return start


def on_llama_cpp(folder: Path, longest: int) -> Start:
    import llama_cpp as llama

    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(bytes(folder / "model.gguf"), llama.llama_model_default_params())
    settings = llama.llama_context_default_params()
    settings.n_ctx = longest
    settings.n_threads = settings.n_threads_batch = THREADS
    context = llama.llama_init_from_model(model, settings)
    words = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def step(tokens: list[int]) -> Any:
        array = (llama.llama_token * len(tokens))(*tokens)
        if llama.llama_decode(context, llama.llama_batch_get_one(array, len(tokens))) != 0:
            raise RuntimeError("llama.cpp could not decode")
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (words,))

    def start() -> Step:
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        return step

    return start


ENGINES = {"Oarlock": on_oarlock, "llama.cpp": on_llama_cpp, "onnxruntime-genai": on_genai}


def main(engine: str, folder: Path, cached: int) -> None:
    start = ENGINES[engine](folder, cached + GENERATED)
    text = np.random.default_rng(0).integers(100, 20000, cached + GENERATED).tolist()
    start()(text[:8])
    step = start()

    def milliseconds(tokens: list[int]) -> float:
        begun = time.perf_counter()
        step(tokens)
        return (time.perf_counter() - begun) * 1e3

    prompt = sum(milliseconds(text[first : min(first + PIECE, cached)]) for first in range(0, cached, PIECE))
    token = statistics.median(milliseconds([token]) for token in text[cached:])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({"prompt": prompt, "token": token, "memory": peak}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
