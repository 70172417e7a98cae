"""export_merged.py FOLDER NAME...: a tiny `t5` or `whisper` with seeded weights, as Optimum exports it."""

import sys
import tempfile
from pathlib import Path
from typing import Any

from shared.decoders import VOCABULARY
from shared.hugging_face import use_optimum

TOKENS = {
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
}


def make(name: str) -> Any:
    import torch
    import transformers

    torch.manual_seed(0)
    if name == "t5":
        sizes = {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4}
        return transformers.T5ForConditionalGeneration(transformers.T5Config(**TOKENS, **sizes))
    sizes = {"d_model": 64, "max_source_positions": 1500, "max_target_positions": 64}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 96}
    return transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**TOKENS, **sizes, init_std=0.12))


def export(name: str, target: Path) -> None:
    from optimum.exporters.onnx import onnx_export_from_model

    task = "text2text-generation" if name == "t5" else "automatic-speech-recognition"
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        draft = Path(scratch, "draft")
        onnx_export_from_model(make(name).eval(), draft, task=f"{task}-with-past", do_validation=False)
        draft.rename(target)


if __name__ == "__main__":
    use_optimum()
    folder, *names = sys.argv[1:]
    for name in names:
        export(name, Path(folder, name))
