"""export_family.py NAME.onnx SIZE...: writes a model for that input shape. Weights that the hub lacks are seeded."""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
import transformers
from torch import nn


class FirstOutput(nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Any) -> Any:
        return next(iter(self.model(x).values()))


class UNet(nn.Module):  # type: ignore[misc]
    """For images with batch norms, or for volumes with instance norms."""

    def __init__(self, channels: int, widths: list[int], volume: bool) -> None:
        super().__init__()
        conv, norm = (nn.Conv3d, nn.InstanceNorm3d) if volume else (nn.Conv2d, nn.BatchNorm2d)

        def layer(inputs: int, outputs: int) -> list[Any]:
            return [conv(inputs, outputs, 3, padding=1), norm(outputs, affine=True), nn.LeakyReLU(0.1)]

        def block(inputs: int, outputs: int) -> Any:
            return nn.Sequential(*layer(inputs, outputs), *layer(outputs, outputs))

        self.down = nn.ModuleList(block(inputs, outputs) for inputs, outputs in pairwise([channels, *widths]))
        self.up = nn.ModuleList(block(deeper + own, own) for deeper, own in pairwise(reversed(widths)))
        self.head = conv(widths[0], 2, 1)
        self.pool = nn.MaxPool3d(2) if volume else nn.MaxPool2d(2)
        self.mode = "trilinear" if volume else "bilinear"

    def forward(self, x: Any) -> Any:
        skips: list[Any] = []
        for block in self.down:
            x = block(self.pool(x) if skips else x)
            skips.append(x)
        for block, skip in zip(self.up, reversed(skips[:-1]), strict=True):
            x = block(torch.cat([nn.functional.interpolate(x, scale_factor=2, mode=self.mode), skip], 1))
        return self.head(x)


class Tagger(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.cells = nn.GRU(80, 256, 2, bidirectional=True, batch_first=True)
        self.head = nn.Linear(512, 64)

    def forward(self, x: Any) -> Any:
        return self.head(self.cells(x)[0]).log_softmax(-1)


def deeplab() -> Any:
    return FirstOutput(torchvision.models.segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None))


def whisper_encoder() -> Any:
    return FirstOutput(transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder)


MODELS: dict[str, Callable[[], Any]] = {
    "mobilenetv2": partial(timm.create_model, "mobilenetv2_100"),
    "mobilenetv3": partial(timm.create_model, "mobilenetv3_large_100"),
    "efficientnet": partial(timm.create_model, "efficientnet_b0"),
    "convnext": partial(timm.create_model, "convnext_atto"),
    "swin": partial(timm.create_model, "swin_tiny_patch4_window7_224"),
    "unet": partial(UNet, 3, [16, 32, 64, 128], volume=False),
    "unet3d": partial(UNet, 1, [8, 16, 32], volume=True),
    "deeplab": deeplab,
    "gru": Tagger,
    "whisper-encoder": whisper_encoder,
}


def calibrate(model: Any, shape: list[int]) -> None:
    """Gives batch norms the statistics of real activations, which would otherwise fade to nothing."""
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = None
        nn.init.uniform_(norm.weight, 0.5, 1)
    if norms:
        with torch.no_grad():
            model.train()(torch.randn(4, *shape[1:]))


def main(path: Path, shape: list[int]) -> None:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    model = MODELS[path.stem]()
    calibrate(model, shape)
    names = {"input_names": ["x"], "output_names": ["y"]}
    torch.onnx.export(model.eval(), (torch.randn(shape),), path, **names, opset_version=18, dynamo=False)


if __name__ == "__main__":
    main(Path(sys.argv[1]), [int(size) for size in sys.argv[2:]])
