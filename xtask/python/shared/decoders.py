"""The families of decoders that are tested, each as a tiny configuration for `transformers`."""

from dataclasses import dataclass
from typing import Any

VOCABULARY = 160
# Texts in the tests are longer than this, and than the context from which Phi's long rotation starts.
WINDOW = 8

TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
WINDOWED = TINY | {"head_dim": 32, "sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
CONVOLVING = TINY | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LONG_ROPE = {
    "rope_type": "longrope",
    "type": "longrope",
    "rope_theta": 10000.0,
    "short_factor": [1 + pair / 8 for pair in range(8)],
    "long_factor": [2.0 + pair for pair in range(8)],
}
QWEN35 = TINY | {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}


@dataclass(frozen=True)
class Family:
    architecture: str
    settings: dict[str, Any]
    variants: tuple[str, ...] = ("fp32", "int4", "int4-exact")


EVERY_VARIANT = ("fp32", "int4", "int4-exact", "int8")
FAMILIES = {
    "llama": Family("LlamaForCausalLM", TINY | {"tie_word_embeddings": True}, EVERY_VARIANT),
    "qwen2": Family("Qwen2ForCausalLM", TINY),
    "qwen3": Family("Qwen3ForCausalLM", TINY | {"head_dim": 32}),
    "qwen3.5": Family("Qwen3_5ForConditionalGeneration", {"text_config": QWEN35, "vision_config": VISION}),
    "qwen3.5_moe": Family(
        "Qwen3_5MoeForConditionalGeneration",
        {"text_config": QWEN35 | EXPERTS | {"shared_expert_intermediate_size": 32}, "vision_config": VISION},
        EVERY_VARIANT,
    ),
    "phi2": Family("PhiForCausalLM", TINY | {"num_attention_heads": 2, "partial_rotary_factor": 0.5}),
    "phi3": Family("Phi3ForCausalLM", TINY | {"original_max_position_embeddings": 64, "sliding_window": WINDOW}),
    "phi3_long": Family(
        "Phi3ForCausalLM", TINY | {"original_max_position_embeddings": 2 * WINDOW, "rope_parameters": LONG_ROPE}
    ),
    "gemma": Family("GemmaForCausalLM", TINY | {"head_dim": 32}),
    "gemma2": Family("Gemma2ForCausalLM", WINDOWED | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 24}),
    "gemma3": Family("Gemma3ForCausalLM", WINDOWED | {"query_pre_attn_scalar": 24}),
    "gpt_oss": Family(
        "GptOssForCausalLM",
        WINDOWED | {"num_local_experts": 6, "num_experts_per_tok": 2, "swiglu_limit": 1.5},
        EVERY_VARIANT,
    ),
    "lfm2": Family("Lfm2ForCausalLM", CONVOLVING | {"block_multiple_of": 32}),
    "lfm2_moe": Family("Lfm2MoeForCausalLM", CONVOLVING | EXPERTS | {"num_dense_layers": 1}, EVERY_VARIANT),
}

# The builder's precision, and then its extra options.
VARIANTS = {
    "fp32": ["fp32"],
    "int4": ["int4"],
    "int4-exact": ["int4", "accuracy_level=1"],
    "int8": ["int8"],
}
