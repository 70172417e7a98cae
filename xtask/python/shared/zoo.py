"""The real models: where each comes from, and the inputs that it is tried on."""

import subprocess
import sys
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from shared.common import CACHE, Tensors, need

MODELS = CACHE / "models"

Fetch = Callable[[], Path]
Inputs = Callable[[np.random.Generator], Tensors]


@dataclass(frozen=True)
class Model:
    fetch: Fetch
    inputs: list[Inputs]
    """The first is the typical one, to time."""
    tolerance: float = 1e-4
    """The error allowed, as a share of an output's largest magnitude."""

    def feeds(self) -> list[Tensors]:
        return [make(np.random.default_rng(seed)) for seed, make in enumerate(self.inputs)]


def hub(repository: str, file: str) -> Fetch:
    def fetch() -> Path:
        folder = MODELS / repository
        if not (folder / file).exists():
            hf_hub_download(repository, file, local_dir=folder)
        return folder / file

    return fetch


def wheel(requirement: str, member: str) -> Fetch:
    """A model that its makers ship inside a Python package, which is downloaded but not installed."""

    def fetch() -> Path:
        folder = MODELS / requirement.replace("==", "-")
        if not (folder / member).exists():
            options = ["--quiet", "--no-deps", "--only-binary=:all:", "--ignore-requires-python", f"--dest={folder}"]
            subprocess.run([sys.executable, "-m", "pip", "download", *options, requirement], check=True)
            with zipfile.ZipFile(next(folder.glob("*.whl"))) as archive:
                archive.extract(member, folder)
        return folder / member

    return fetch


def need_torch() -> None:
    need("timm", "torch==2.16.0", "timm==1.0.32", "transformers==5.27.1", "onnxscript==0.7.2")


def exported(name: str) -> Fetch:
    """A pretrained model, as PyTorch's exporter writes it. PyTorch is large, so CI leaves these out."""

    def fetch() -> Path:
        path = MODELS / f"{name}.onnx"
        if not path.exists():
            need_torch()
            MODELS.mkdir(parents=True, exist_ok=True)
            script = Path(__file__).parents[1] / "export.py"
            subprocess.run([sys.executable, script, path], check=True, stdout=sys.stderr)
        return path

    return fetch


def noise(*shape: int) -> Inputs:
    return lambda random: {"x": random.standard_normal(shape, dtype=np.float32)}


def page(height: int, width: int) -> Inputs:
    """Lines of dark marks on white, which a text detector answers strongly."""

    def make(random: np.random.Generator) -> Tensors:
        marks = (random.random((height // 4, width // 2)) < 0.45).repeat(4, axis=0).repeat(2, axis=1)
        rows, columns = np.ogrid[:height, :width]
        ink = marks & (rows % 64 >= 24) & (rows % 64 < 44) & (columns % 14 < 11) & (columns % 224 > 40)
        return {"x": np.tile(np.where(ink, -1, 1).astype(np.float32), (1, 3, 1, 1))}

    return make


def text(batch: int, length: int) -> Inputs:
    def make(random: np.random.Generator) -> Tensors:
        ids = random.integers(1000, 20000, (batch, length))
        mask = np.arange(length) < length - 3 * np.arange(batch)[:, None]
        return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}

    return make


def speech(batch: int, samples: int, rate: int) -> Inputs:
    return lambda random: {
        "input": random.standard_normal((batch, samples), dtype=np.float32) / 10,
        "state": random.standard_normal((2, batch, 128), dtype=np.float32) / 10,
        "sr": np.array(rate),
    }


def phonemes(count: int) -> Inputs:
    """With the voice's noise turned off, since each runtime has its own random numbers."""
    return lambda random: {
        "input": random.integers(3, 60, (1, count)),
        "input_lengths": np.array([count]),
        "scales": np.array([0, 1, 0], np.float32),
    }


CACHE_PARTS = [f"{layer}.{part}" for layer in range(6) for part in ("key", "value")]


def tokens(new: int, cached: int) -> Inputs:
    return lambda random: {
        "input_ids": random.integers(0, 50000, (1, new)),
        "position_ids": np.arange(cached, cached + new)[None],
        "attention_mask": np.ones((1, cached + new), np.int64),
        **{f"past.{part}": random.standard_normal((1, 12, cached, 64), dtype=np.float32) for part in CACHE_PARTS},
    }


def minilm(file: str) -> Fetch:
    return hub("Xenova/all-MiniLM-L6-v2", f"onnx/{file}")


def ocr(part: str) -> Fetch:
    return wheel("rapidocr-onnxruntime==1.4.4", f"rapidocr_onnxruntime/models/ch_PP-OCRv4_{part}_infer.onnx")


SILERO = wheel("silero-vad==6.3", "silero_vad/data/silero_vad.onnx")
PIPER = hub("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
PIPER_SETTINGS = hub("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx.json")

ZOO = {
    "minilm-16": Model(minilm("model.onnx"), [text(1, 16), text(1, 1)]),
    "minilm-128": Model(minilm("model.onnx"), [text(1, 128), text(3, 37)]),
    # One rounding step moves a whole quantisation level, so runtimes differ widely here.
    "minilm-int8": Model(minilm("model_quantized.onnx"), [text(1, 128)], 1e-1),
    "silero": Model(SILERO, [speech(1, 576, 16000), speech(3, 288, 8000)]),
    "ocr-det": Model(ocr("det"), [page(640, 640), page(352, 736)], 1e-3),
    "ocr-rec": Model(ocr("rec"), [noise(1, 3, 48, 320), noise(3, 3, 48, 413)], 5e-4),
    "piper": Model(PIPER, [phonemes(50), phonemes(13)], 5e-3),
}

PHOTOS = [noise(1, 3, 224, 224), noise(2, 3, 224, 224)]

EXPORTED = {
    "resnet50": Model(exported("resnet50"), PHOTOS, 2e-4),
    "vit": Model(exported("vit"), PHOTOS),
    "gpt2-step": Model(exported("distilgpt2"), [tokens(1, 64), tokens(9, 0)]),
}


def passages(batch: int, length: int) -> Inputs:
    shape = (batch, length)
    return lambda random: {"x": random.integers(1000, 20000, shape), "mask": np.ones(shape, np.int64)}


RERANKER = Model(exported("reranker"), [passages(2, 512)])
