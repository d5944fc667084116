"""Tiny configs with the structure of real ones. test_rows.py takes each through all that a family must do."""

# Sizes are uneven on purpose. A row changes these, and should have three blocks or more.
SIZES = {
    "num_hidden_layers": 3,
    "vocab_size": 131,
    "hidden_size": 78,
    "intermediate_size": 101,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "rms_norm_eps": 1e-3,
    "pad_token_id": None,
}

ROWS = {
    "llama": SIZES | {"model_type": "llama"},
    "mixtral": SIZES | {"model_type": "mixtral", "sliding_window": 40},
    "qwen2_moe": SIZES
    | {
        "model_type": "qwen2_moe",
        "num_experts": 6,
        "moe_intermediate_size": 45,
        "shared_expert_intermediate_size": 150,
    },
    "qwen3_moe": SIZES
    | {
        "model_type": "qwen3_moe",
        "num_experts": 70,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 33,
        "norm_topk_prob": True,
        "mlp_only_layers": [1],
    },
    "granitemoe": SIZES
    | {
        "model_type": "granitemoe",
        "tie_word_embeddings": True,
        "num_local_experts": 20,
        "num_experts_per_tok": 5,
        "embedding_multiplier": 12.0,
        "attention_multiplier": 0.11,
        "residual_multiplier": 0.22,
        "logits_scaling": 6.0,
    },
    "gpt_oss": SIZES
    | {"model_type": "gpt_oss", "num_local_experts": 8, "sliding_window": 40, "swiglu_limit": 0.8},
    "granite": SIZES
    | {
        "model_type": "granite",
        "tie_word_embeddings": True,
        "attention_bias": True,
        "mlp_bias": True,
        "embedding_multiplier": 12.0,
        "attention_multiplier": 0.11,
        "residual_multiplier": 0.22,
        "logits_scaling": 6.0,
    },
}
