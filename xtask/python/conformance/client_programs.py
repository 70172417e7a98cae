"""Programs that use other people's packages, which use ONNX Runtime.

`client_programs.py NAME OUT.npz` runs one twice, and saves the second time's results and seconds. Those include the
loading of its models, but no download or import.
"""

import io
import json
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.generation import exported
from shared.hugging_face import use_optimum
from shared.zoo import PIPER, PIPER_SETTINGS, SILERO, hub, minilm

Results = dict[str, Any]

SENTENCES = ["The boat leaves at dawn.", "Bring two oars, a rope, and something to eat.", "Who has the map?"]


def rapidocr() -> Results:
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr_onnxruntime import RapidOCR

    page = Image.new("RGB", (900, 260), "white")
    for row, line in enumerate(SENTENCES):
        ImageDraw.Draw(page).text((30, 25 + 75 * row), line, "black", ImageFont.load_default(36))
    boxes, lines, scores = zip(*RapidOCR()(np.array(page))[0], strict=True)
    return {"lines": lines, "boxes": boxes, "scores": scores}


def speak() -> list[Any]:
    """With the voice's noise turned off, since each runtime has its own random numbers."""
    from piper import PiperVoice, SynthesisConfig

    voice, quiet = PiperVoice.load(PIPER(), PIPER_SETTINGS()), SynthesisConfig(noise_scale=0, noise_w_scale=0)
    return [chunk.audio_float_array for chunk in voice.synthesize(" ".join(SENTENCES), quiet)]


def piper() -> Results:
    sentences = speak()
    return {"samples": [len(sentence) for sentence in sentences], "sound": np.concatenate(sentences)}


def silero_vad() -> Results:
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    speech = np.concatenate([np.pad(sentence, 11025) for sentence in speak()])
    sound = torch.tensor(np.interp(np.arange(0, len(speech), 22050 / 16000), np.arange(len(speech)), speech)).float()
    model = load_silero_vad(onnx=True)
    stretches = [(found["start"], found["end"]) for found in get_speech_timestamps(sound, model)]
    return {"stretches": stretches, "probabilities": model.audio_forward(sound, 16000).numpy()}


def sherpa_onnx() -> Results:
    """Speaks with Piper's voice, and finds the speech with silero-vad, both in C++ on its own copy of the library."""
    import onnx
    import sherpa_onnx as sherpa

    settings = json.loads(PIPER_SETTINGS().read_text())
    with tempfile.TemporaryDirectory() as folder:
        # It takes from a voice's metadata what Piper takes from the settings.
        voice, tokens = onnx.load(PIPER()), Path(folder, "tokens.txt")
        kind = {"model_type": "vits", "comment": "piper", "has_espeak": "1", "n_speakers": "1", "sample_rate": "22050"}
        onnx.helper.set_model_props(voice, kind | {"language": "English", "voice": "en-us"})
        onnx.save(voice, f"{folder}/voice.onnx")
        tokens.write_text("".join(f"{sound} {ids[0]}\n" for sound, ids in settings["phoneme_id_map"].items()))
        vits = sherpa.OfflineTtsVitsModelConfig(f"{folder}/voice.onnx", "", str(tokens), noise_scale=0, noise_scale_w=0)
        speaker = sherpa.OfflineTts(sherpa.OfflineTtsConfig(sherpa.OfflineTtsModelConfig(vits=vits, num_threads=2)))
    spoken = []
    for sounds in ("ðə bˈoʊt lˈiːvz æt dˈɔːn.", "hˌuː hɐz ðə mˈæp?"):  # noqa: RUF001
        request = sherpa.GenerationConfig()
        request.phoneme_codepoints = [[ord(sound) for sound in sounds]]
        spoken.append(np.pad(speaker.generate(sounds, request).samples, 22050))
    speech = np.concatenate(spoken)
    sound = np.interp(np.arange(0, len(speech), 22050 / 16000), np.arange(len(speech)), speech)

    detector = sherpa.VoiceActivityDetector(sherpa.VadModelConfig(sherpa.SileroVadModelConfig(str(SILERO()))))
    for chunk in np.array_split(sound, len(sound) // 512):
        detector.accept_waveform(chunk)
    stretches = []
    while not detector.empty():
        stretches.append((detector.front.start, len(detector.front.samples)))
        detector.pop()
    assert len(stretches) == len(spoken)
    return {"stretches": stretches, "sound": speech}


def fastembed() -> Results:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name, folder = "Xenova/all-MiniLM-L6-v2", minilm("model.onnx")().parents[1]
    for file in ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        hub(name, file)()
    if all(model["model"] != name for model in TextEmbedding.list_supported_models()):
        TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384)
    vectors = np.array(list(TextEmbedding(name, specific_model_path=str(folder)).embed([*SENTENCES, "I need a chart"])))
    return {"nearest": SENTENCES[np.argmax(vectors[:-1] @ vectors[-1])], "vectors": vectors}


def magika() -> Results:
    from magika import Magika

    root, archive, detector = Path(__file__).parents[3], io.BytesIO(), Magika()
    contents = [(root / name).read_bytes() for name in ("README.md", "Cargo.toml", "xtask/src/tools.rs", ".ci/run")]
    with zipfile.ZipFile(archive, "w") as packed:
        packed.writestr(zipfile.ZipInfo("notes.md"), contents[0])
    found = [detector.identify_bytes(content) for content in (*contents, archive.getvalue())]
    return {"kinds": [str(result.output.label) for result in found], "scores": [result.score for result in found]}


def genai() -> Results:
    """Each of SmolLM2's caches is one tensor, which is both an input and an output."""
    import onnxruntime_genai

    model = onnxruntime_genai.Model(str(exported("fp32")))
    tokenizer, settings = onnxruntime_genai.Tokenizer(model), onnxruntime_genai.GeneratorParams(model)
    settings.set_search_options(max_length=64, min_length=64, do_sample=False)
    generator = onnxruntime_genai.Generator(model, settings)
    generator.append_tokens(tokenizer.encode(SENTENCES[0]))
    while not generator.is_done():
        generator.generate_next_token()
    return {"text": tokenizer.decode(generator.get_sequence(0))}


def optimum() -> Results:
    """Beams reorder the cache at each step, and with `use_io_binding` the outputs go into PyTorch's tensors."""
    use_optimum()
    from optimum.onnxruntime import ORTModelForSeq2SeqLM
    from transformers import AutoTokenizer

    name = "google-t5/t5-small"
    model, tokenizer = ORTModelForSeq2SeqLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    texts = [f"translate English to German: {sentence}" for sentence in SENTENCES]
    inputs = tokenizer(texts, return_tensors="pt", padding=True)
    results = {}
    for beams, binds in ((1, False), (4, False), (4, True)):
        model.use_io_binding = binds
        tokens = model.generate(**inputs, num_beams=beams, max_new_tokens=24)
        results[f"beams={beams} binds={binds}"] = tokenizer.batch_decode(tokens, skip_special_tokens=True)
    return results


def sentence_transformers() -> Results:
    use_optimum()
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", backend="onnx")
    vectors = model.encode([*SENTENCES, "I need a chart"])
    return {"nearest": SENTENCES[np.argmax(vectors[:-1] @ vectors[-1])], "vectors": vectors}


# Each program, with the packages that it needs by their modules' names, and the error allowed in its floats.
PIPER_PACKAGE = {"piper": "piper-tts==1.8.0"}
PROGRAMS: dict[str, tuple[Callable[[], Results], dict[str, str], float]] = {
    "rapidocr": (rapidocr, {"rapidocr_onnxruntime": "rapidocr-onnxruntime==1.4.4"}, 1e-3),
    "piper": (piper, PIPER_PACKAGE, 5e-3),
    "silero-vad": (silero_vad, PIPER_PACKAGE | {"silero_vad": "silero-vad==6.3"}, 5e-3),
    "sherpa-onnx": (sherpa_onnx, {"sherpa_onnx": "sherpa-onnx==2.0.4"}, 5e-3),
    "fastembed": (fastembed, {"fastembed": "fastembed==0.10.0"}, 1e-4),
    "magika": (magika, {"magika": "magika==1.0.3"}, 1e-4),
    "genai": (genai, {"onnxruntime_genai": "--no-deps onnxruntime-genai==0.18.0"}, 0),
    "optimum": (optimum, {}, 0),
    "sentence-transformers": (sentence_transformers, {}, 1e-4),
}


def main(name: str, path: str) -> None:
    program = PROGRAMS[name][0]
    program()
    start = time.perf_counter()
    results = program()
    np.savez(path, seconds=time.perf_counter() - start, **results)


if __name__ == "__main__":
    main(*sys.argv[1:])
