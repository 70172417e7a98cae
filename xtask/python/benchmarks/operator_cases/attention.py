"""Attention in each of its spellings, and rotary embeddings."""

from collections.abc import Iterator

import numpy as np

from benchmarks.operator_cases.case import MICROSOFT, TOKENS, Case, i32, node, signed

HEADS = (1, 12, 512, 64)


def attention() -> Iterator[Case]:
    yield from node("Attention", [HEADS] * 3, opset=23)
    yield from node("Attention-causal", [HEADS] * 3, opset=23, is_causal=1)
    yield from node(MICROSOFT + "Attention", [TOKENS], [signed(768, 2304, scale=0.03), (2304,)], num_heads=12)
    yield from node(MICROSOFT + "MultiHeadAttention", [TOKENS] * 3, num_heads=12)
    name = MICROSOFT + "GroupQueryAttention"
    prompt = [(1, 2048, 256), (1, 2048, 128), (1, 2048, 128), None, None, np.array([2047], i32), i32(2048)]
    yield from node(f"{name}-prompt", prompt, outputs=3, num_heads=4, kv_num_heads=2)
    past = (1, 4, 1024, 64)
    token = [(1, 1, 1024), (1, 1, 256), (1, 1, 256), past, past, np.array([1024], i32), i32(1025)]
    yield from node(f"{name}-token", token, outputs=3, num_heads=16, kv_num_heads=4)
    rows = [(1, 256, 256)] * 3
    yield from node("LinearAttention", rows, outputs=2, opset=27, q_num_heads=4, kv_num_heads=4, update_rule="linear")


def rotary() -> Iterator[Case]:
    tables = [(512, 32), (512, 32)]
    positions = np.arange(512)[None]
    yield from node("RotaryEmbedding", [HEADS, *tables, positions], opset=23)
    yield from node(MICROSOFT + "RotaryEmbedding", [HEADS, positions], tables)
    yield from node(MICROSOFT + "RotaryEmbedding-interleaved", [HEADS, positions], tables, interleaved=1)


def cases() -> list[Case]:
    return [*attention(), *rotary()]
