"""Mixtures of experts, and the operators of decoders with convolutions or recurrences."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.operator_cases.case import MICROSOFT, TOKENS, Case, indices, node, signed, typed, u8

EXPERTS = 16
WIDTH = 1024
INNER = 512


def experts() -> Iterator[Case]:
    routing: dict[str, Any] = {"k": 4, "activation_type": "swiglu", "swiglu_fusion": 1, "normalize_routing_weights": 1}
    layers = [(2 * INNER, WIDTH), (WIDTH, INNER)]
    for name, tokens in {"token": 1, "prompt": 128}.items():
        inputs = [signed(tokens, WIDTH), (tokens, EXPERTS)]
        first, second = (signed(EXPERTS, *layer, scale=0.03) for layer in layers)
        yield from node(f"{MICROSOFT}MoE-{name}", inputs, [first, None, second], **routing)
        coded = []
        for columns, depth in layers:
            coded += [typed(u8, EXPERTS, columns, depth // 2), signed(EXPERTS, columns, depth // 32, scale=0.01), None]
        yield from node(f"{MICROSOFT}QMoE-{name}", inputs, coded, block_size=32, **routing)


def hybrid() -> Iterator[Case]:
    for name, tokens in {"token": 1, "prompt": 512}.items():
        inputs: list[Any] = [(1, 1024, tokens), (1024, 1, 4), (1024,), (1, 1024, 3)]
        yield from node(f"{MICROSOFT}CausalConvWithState-{name}", inputs, outputs=2)
    yield from node(MICROSOFT + "GatedAdd", [TOKENS, TOKENS, (1, 512, 1)])
    yield from node(MICROSOFT + "GatedRMSNorm", [TOKENS, (128,), TOKENS])
    yield from node(MICROSOFT + "LinearAttentionGate", [(1, 4096, 32), (32,), (32,), (1, 4096, 32)], outputs=2)
    for name, tokens in {"token": 1, "prompt": 128}.items():
        rows = [signed(1, tokens, 16 * 128, scale=0.1)] * 3
        inputs = [*rows, (1, 16, 128, 128), np.full((1, tokens, 16), -0.1, np.float32), (1, tokens, 16)]
        yield from node(f"{MICROSOFT}LinearAttention-{name}", inputs, outputs=2, q_num_heads=16, kv_num_heads=16)
    inputs = [(1, 12, 512, 64), indices(512, 3, 1, 512)]
    yield from node(MICROSOFT + "MRotaryEmbedding", inputs, [(512, 32)] * 2, mrope_section=[12, 10, 10])


def cases() -> list[Case]:
    return [*experts(), *hybrid()]
