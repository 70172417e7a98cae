"""export.py NAME.onnx: writes resnet50, vit, reranker or distilgpt2, pretrained, as PyTorch's exporter does."""

import sys
from pathlib import Path
from typing import Any

import timm
import torch
import transformers

from shared.zoo import CACHE_PARTS


class Vit(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")

    def forward(self, x: Any) -> Any:
        return self.model(pixel_values=x).logits


class Reranker(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        name = "cross-encoder/ms-marco-MiniLM-L6-v2"
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(name)

    def forward(self, x: Any, mask: Any) -> Any:
        return self.model(input_ids=x, attention_mask=mask).logits


class Gpt2(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        name = "distilbert/distilgpt2"
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")

    def forward(self, ids: Any, positions: Any, mask: Any, past: list[Any]) -> tuple[Any, ...]:
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        out = self.model(
            input_ids=ids, position_ids=positions, attention_mask=mask, past_key_values=cache, use_cache=True
        )
        return (out.logits, *[part for layer in out.past_key_values.layers for part in (layer.keys, layer.values)])


def export(path: Path, model: Any, example: Any, inputs: list[str], outputs: list[str], dynamic: Any) -> None:
    names = {"input_names": inputs, "output_names": outputs, "dynamic_shapes": dynamic}
    torch.onnx.export(model.eval(), example, path, **names, opset_version=18, dynamo=True, external_data=False)


def main(path: Path) -> None:
    if path.stem == "distilgpt2":
        ones, past = torch.ones(1, 8, dtype=torch.long), [torch.randn(1, 12, 5, 64) for _ in CACHE_PARTS]
        export(
            path,
            Gpt2(),
            (ones[:, :3].clone(), torch.arange(5, 8)[None], ones, past),
            ["input_ids", "position_ids", "attention_mask", *[f"past.{part}" for part in CACHE_PARTS]],
            ["logits", *[f"present.{part}" for part in CACHE_PARTS]],
            ({1: "seq"}, {1: "seq"}, {1: "total"}, [{2: "past"} for _ in CACHE_PARTS]),
        )
    elif path.stem == "reranker":
        example = (torch.randint(1000, 20000, (2, 512)), torch.ones(2, 512, dtype=torch.long))
        export(path, Reranker(), example, ["x", "mask"], ["y"], None)
    else:
        model = Vit() if path.stem == "vit" else timm.create_model(f"{path.stem}.a1_in1k", pretrained=True)
        export(path, model, (torch.randn(2, 3, 224, 224),), ["x"], ["logits"], ({0: "batch"},))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
