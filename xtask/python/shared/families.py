"""More families of model than `zoo` has, and some of both as ONNX Runtime's tools quantise them."""

import logging
import subprocess
import sys
from pathlib import Path
from typing import Literal

import numpy as np

from shared.common import Tensors, need
from shared.zoo import EXPORTED, MODELS, RERANKER, ZOO, Model, need_torch, noise, wheel

Form = Literal["qdq", "qoperator", "dynamic"]


def exported(name: str, *shape: int) -> Model:
    def fetch() -> Path:
        path = MODELS / f"{name}.onnx"
        if not path.exists():
            need_torch()
            MODELS.mkdir(parents=True, exist_ok=True)
            script = Path(__file__).parents[1] / "export_family.py"
            subprocess.run([sys.executable, script, path, *map(str, shape)], check=True, stdout=sys.stderr)
        return path

    return Model(fetch, [noise(*shape)], 5e-4)


class Samples:
    """A few inputs, from which the quantiser takes each tensor's range."""

    def __init__(self, model: Model) -> None:
        self.feeds = (model.inputs[0](np.random.default_rng(seed)) for seed in range(4))

    def get_next(self) -> Tensors | None:
        return next(self.feeds, None)


def quantized(name: str, source: Model, form: Form) -> Model:
    """Its weights have 7 bits, as ONNX Runtime advises for x86. The dynamic form takes attention's products too."""

    def fetch() -> Path:
        from onnxruntime import quantization as tools

        path = MODELS / f"{name}-{form}.onnx"
        if path.exists():
            return path
        logging.disable(logging.WARNING)
        settings = {"per_channel": True, "reduce_range": True, "weight_type": tools.QuantType.QInt8}
        if form == "dynamic":
            tools.quantize_dynamic(
                source.fetch(), path, ["MatMul"], extra_options={"MatMulConstBOnly": False}, **settings
            )
        else:
            layout = tools.QuantFormat.QDQ if form == "qdq" else tools.QuantFormat.QOperator
            tools.quantize_static(
                source.fetch(), path, Samples(source), layout, activation_type=tools.QuantType.QUInt8, **settings
            )
        return path

    # One rounding step moves a whole level, so runtimes differ by this much.
    return Model(fetch, source.inputs[:1], 0.15)


def forest() -> Path:
    path = MODELS / "forest.onnx"
    if not path.exists():
        need("skl2onnx", "scikit-learn==1.9.1", "skl2onnx==1.20.0")
        from skl2onnx import to_onnx
        from sklearn.ensemble import RandomForestClassifier

        x = np.random.default_rng(0).standard_normal((5000, 30), dtype=np.float32)
        y = np.digitize(x[:, 0] * x[:, 1] + np.sin(x[:, 2:9]).sum(1), [-1, 1])
        fitted = RandomForestClassifier(n_estimators=200, max_depth=12, random_state=0).fit(x, y)
        MODELS.mkdir(parents=True, exist_ok=True)
        path.write_bytes(to_onnx(fitted, x[:1], options={"zipmap": False}).SerializeToString())
    return path


def rows(random: np.random.Generator) -> Tensors:
    return {"X": random.standard_normal((1000, 30), dtype=np.float32)}


def file_bytes(random: np.random.Generator) -> Tensors:
    return {"bytes": random.integers(0, 256, (1, 2048), np.int32)}


PHOTO = (1, 3, 224, 224)

FAMILIES = {name: exported(name, *PHOTO) for name in ("mobilenetv2", "mobilenetv3", "efficientnet", "convnext", "swin")}
FAMILIES |= {
    "unet": exported("unet", 1, 3, 256, 256),
    "unet3d": exported("unet3d", 1, 1, 32, 32, 32),
    "deeplab": exported("deeplab", 1, 3, 384, 384),
    "gru": exported("gru", 4, 100, 80),
    "whisper-encoder": exported("whisper-encoder", 1, 80, 3000),
    "reranker": RERANKER,
    "magika": Model(wheel("magika==1.0.1", "magika/models/standard_v3_3/model.onnx"), [file_bytes]),
    "forest": Model(forest, [rows]),
}
FAMILIES |= {
    "resnet50-qdq": quantized("resnet50", EXPORTED["resnet50"], "qdq"),
    "mobilenetv2-qdq": quantized("mobilenetv2", FAMILIES["mobilenetv2"], "qdq"),
    "mobilenetv2-qoperator": quantized("mobilenetv2", FAMILIES["mobilenetv2"], "qoperator"),
    "minilm-dynamic": quantized("minilm", ZOO["minilm-128"], "dynamic"),
    "whisper-encoder-dynamic": quantized("whisper-encoder", FAMILIES["whisper-encoder"], "dynamic"),
}
