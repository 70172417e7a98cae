"""Chats with a language model: each line of the standard input gets a reply, which is printed as it is made.

The model's folder is one that onnxruntime-genai's builder has written. This needs `oarlock`, `onnx`,
`transformers` and `jinja2`, but not PyTorch.
"""

import argparse
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from transformers import AutoTokenizer

import oarlock

Logits = NDArray[np.float32]

# A prompt is read this many tokens at a time, because most models give logits for every token.
PIECE_TOKENS = 256
# A reply is cut short after this many tokens.
LONGEST_REPLY = 512
# Only this many of the likeliest tokens can be drawn.
CANDIDATES = 40


@dataclass
class Text:
    """The state of one text. Any number of them can share a decoder."""

    scope: oarlock.Scope
    length: int = 0


class Decoder:
    """The model, with its caches of keys and values, and any other state, kept in a scope from one run to the next."""

    def __init__(self, folder: Path) -> None:
        settings = json.loads((folder / "genai_config.json").read_text())["model"]
        self.end_tokens = np.ravel(settings["eos_token_id"]).tolist()
        self.longest_text = settings["context_length"]
        # Each output `present.NAME` goes back in as `past_key_values.NAME` or `past.NAME`.
        names = [value.name for value in onnx.load(folder / "model.onnx", load_external_data=False).graph.input]
        carry = {"present." + name.partition(".")[2]: name for name in names if name.startswith("past")}
        self.executor = oarlock.Executor(folder / "model.onnx", carry=carry)
        self.inputs = {port.name: port for port in self.executor.inputs}

        # A cache starts with no tokens, unless it only ever holds a window of them.
        sizes = {"batch_size": 1, "kv_cache_dim": settings["decoder"]["head_size"]}
        if window := settings["decoder"].get("sliding_window"):
            sizes["past_sliding_length"] = window["window_size"]
        self.empty = oarlock.Scope()
        for name in carry.values():
            port = self.inputs[name]
            shape = [axis if isinstance(axis, int) else sizes.get(axis or "", 0) for axis in port.shape or ()]
            self.empty[name] = np.zeros(shape, port.dtype)

    def start(self) -> Text:
        return Text(self.empty.child())

    def read(self, text: Text, tokens: list[int]) -> Logits:
        """Adds tokens to a text, and gives the logits of the token that follows them."""
        if text.length + len(tokens) > self.longest_text:
            sys.exit(f"the model can read at most {self.longest_text} tokens")
        for start in range(0, len(tokens), PIECE_TOKENS):
            piece = tokens[start : start + PIECE_TOKENS]
            end = text.length + len(piece)
            inputs: dict[str, Any] = {"input_ids": [piece], "attention_mask": np.ones((1, end), np.int64)}
            if port := self.inputs.get("position_ids"):
                # A model that can also see images takes a time, a row and a column. For text they are all the same.
                repeats = (3, 1, 1) if len(port.shape or ()) == 3 else (1, 1)
                inputs["position_ids"] = np.tile(np.arange(text.length, end), repeats)
            logits: Logits = self.executor.run(inputs, outputs=["logits"], scope=text.scope)["logits"][0, -1]
            text.length = end
        return logits


class Chat:
    def __init__(self, folder: Path, temperature: float, seed: int | None) -> None:
        self.decoder = Decoder(folder)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.temperature = temperature
        self.random = np.random.default_rng(seed)
        self.messages: list[dict[str, str]] = []
        # The model's state after the conversation so far, and what that state has read.
        self.text = self.decoder.start()
        self.transcript = ""

    def catch_up(self) -> Logits:
        """Gives the model the part of the conversation that it has not read."""
        prompt = self.tokenizer.apply_chat_template(self.messages, tokenize=False, add_generation_prompt=True)
        # Some templates rewrite earlier turns, for instance to drop their reasoning.
        if not prompt.startswith(self.transcript):
            self.text = self.decoder.start()
            self.transcript = ""
        tokens = self.tokenizer.encode(prompt.removeprefix(self.transcript), add_special_tokens=False)
        self.transcript = prompt
        return self.decoder.read(self.text, tokens)

    def pick(self, logits: Logits) -> int:
        """Adding Gumbel noise to logits and taking the largest is the same as drawing from their softmax."""
        tokens = np.argpartition(logits, -CANDIDATES)[-CANDIDATES:]
        return int(tokens[np.argmax(logits[tokens] + self.temperature * self.random.gumbel(size=CANDIDATES))])

    def answer(self, question: str) -> None:
        self.messages.append({"role": "user", "content": question})
        logits = self.catch_up()
        tokens: list[int] = []
        reply = ""
        while len(tokens) < LONGEST_REPLY and (token := self.pick(logits)) not in self.decoder.end_tokens:
            tokens.append(token)
            so_far = self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
            # One character may take several tokens.
            if not so_far.endswith("\N{REPLACEMENT CHARACTER}"):
                print(so_far.removeprefix(reply), end="", flush=True)
                reply = so_far
            logits = self.decoder.read(self.text, [token])
        print()
        self.transcript += reply
        self.messages.append({"role": "assistant", "content": reply})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("temperature", type=float, nargs="?", default=0.4, help="0 always picks the likeliest token")
    parser.add_argument("seed", type=int, nargs="?")
    chat = Chat(**vars(parser.parse_args()))
    while True:
        try:
            question = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        chat.answer(question)


if __name__ == "__main__":
    main()
