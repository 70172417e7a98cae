"""Optimum and sentence-transformers. They need an older `transformers` than the other scripts, so they lie apart."""

import functools
import subprocess
import sys

from shared.common import CACHE, need

# With `--no-deps`, so that PyTorch and NumPy are not installed a second time.
PACKAGES = [
    "huggingface_hub==0.36.0",
    "optimum==2.1.0",
    "optimum-onnx==0.1.0",
    "sentence-transformers==5.1.2",
    "tokenizers==0.22.1",
    "transformers==4.57.6",
]
SHARED = {
    "torch": "torch==2.16.0",
    "onnxscript": "onnxscript==0.7.2",
    "regex": "regex",
    "requests": "requests",
    "safetensors": "safetensors",
    "sklearn": "scikit-learn==1.9.1",
}


@functools.cache
def use_optimum() -> None:
    """Installs them if need be, and makes this process import them and the versions that they need."""
    folder = CACHE / "optimum"
    record = folder / "requirements.txt"
    for module, requirement in SHARED.items():
        need(module, requirement)
    if not record.exists() or record.read_text().split() != PACKAGES:
        options = ["--quiet", "--no-deps", "--upgrade", f"--target={folder}"]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *PACKAGES], check=True)
        record.write_text("\n".join(PACKAGES))
    for name in [name for name in sys.modules if name.partition(".")[0] == "huggingface_hub"]:
        del sys.modules[name]
    sys.path.insert(0, str(folder))
