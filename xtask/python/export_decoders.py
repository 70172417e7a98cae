"""export_decoders.py FOLDER NAME...: tiny decoders with seeded weights, as onnxruntime-genai's builder writes them.

A name is a family and a variant, such as `llama-int4`. Each goes into a folder of that name.
"""

import json
import runpy
import sys
import tempfile
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from shared.decoders import FAMILIES, VARIANTS, VOCABULARY


def seed_weights(model: Any) -> None:
    """A new model's biases are 0, its scales 1 and its products tiny, which would hide mistakes."""
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            spread = 0.3 if tensor.ndim == 1 or "conv" in name.split(".")[-2] else 0.12
            tensor.copy_(torch.randn_like(tensor) * spread + (tensor if tensor.ndim == 1 else 0))


def add_fp4_experts(path: Path) -> None:
    """The builder quantises gpt-oss's experts only from the 4-bit floats in which they are published."""
    tensors = load_file(path)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, depth, columns = tensors[name].shape
        blocks = (experts, columns, depth // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
        # Exponents, of which 127 means a scale of 1.
        tensors[f"{name}_scales"] = torch.randint(121, 124, blocks, dtype=torch.uint8)
    save_file(tensors, path, {"format": "pt"})


def add_older_rotation(path: Path) -> None:
    """The builder reads Gemma 3's rotation as `transformers` 4 described it."""
    settings = json.loads(path.read_text())
    settings["rope_parameters"]["rope_type"] = "default"
    path.write_text(json.dumps(settings))
    transformers.Gemma3TextConfig.rope_local_base_freq = 100.0


def save_source(family: str, folder: Path) -> None:
    kind = getattr(transformers, FAMILIES[family].architecture)
    model = kind(kind.config_class(**FAMILIES[family].settings))
    seed_weights(model)
    model.save_pretrained(folder)
    if family == "gpt_oss":
        add_fp4_experts(folder / "model.safetensors")
    if family == "gemma3":
        add_older_rotation(folder / "config.json")
    words = tokenizers.models.BPE({f"w{number}": number for number in range(VOCABULARY)}, [])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)


def export(name: str, target: Path) -> None:
    family, _, variant = name.partition("-")
    precision, *options = VARIANTS[variant]
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        source, draft, cache = (f"{scratch}/{part}" for part in ("source", "draft", "cache"))
        save_source(family, Path(source))
        flags = ["-i", source, "-o", draft, "-c", cache, "-p", precision, "-e", "cpu"]
        sys.argv[1:] = [*flags, "--extra_options", "hf_token=false", *options]
        runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
        Path(draft).rename(target)


if __name__ == "__main__":
    folder, *names = sys.argv[1:]
    for name in names:
        export(name, Path(folder, name))
