"""export_smollm.py FOLDER: SmolLM2-135M as onnxruntime-genai's builder writes it, and the same weights for llama.cpp.

The folder's name ends in the precision, `-fp32` or `-int4`. Both files give logits for the last token only.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_gguf(source: Path, path: Path, four_bits: bool) -> None:
    config = json.loads((source / "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(source / "model.safetensors").items():
        values = tensor.float().numpy()
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring pairs, where the hub's weights pair the two halves of a head.
            values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        kind = gguf.GGMLQuantizationType["Q4_0" if four_bits and values.ndim == 2 else "F32"]
        writer.add_tensor(names.get_name(name, (".weight",)), gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(folder: Path) -> None:
    precision = folder.name.rpartition("-")[2]
    source = folder.parent / REPOSITORY
    snapshot_download(REPOSITORY, local_dir=source, allow_patterns=["*.json", "*.safetensors"])
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, "draft")
        flags = ["-i", str(source), "-o", str(draft), "-p", precision, "-e", "cpu", "-c", f"{scratch}/cache"]
        options = ["--extra_options", "hf_token=false", "prune_lm_head=true"]
        subprocess.run([sys.executable, "-m", "onnxruntime_genai.models.builder", *flags, *options], check=True)
        write_gguf(source, draft / "model.gguf", precision == "int4")
        draft.rename(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
