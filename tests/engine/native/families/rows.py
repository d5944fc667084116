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

LOCAL, GLOBAL = "sliding_attention", "full_attention"
PHI = SIZES | {"model_type": "phi3", "hidden_size": 96, "head_dim": 16, "intermediate_size": 128}
GEMMA = SIZES | {"sliding_window": 21, "layer_types": [LOCAL, GLOBAL, LOCAL, GLOBAL], "num_hidden_layers": 4}
QWEN3_5 = SIZES | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 72,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000_000,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [1, 1, 1],
    },
}

ROWS = {
    "qwen3.5": QWEN3_5,
    "qwen3.5-moe": QWEN3_5
    | {
        "model_type": "qwen3_5_moe_text",
        # With random weights a recurrent state magnifies rounding, and a changed choice of experts the more.
        "num_hidden_layers": 3,
        "full_attention_interval": 2,
        "num_experts": 6,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 37,
        "shared_expert_intermediate_size": 45,
    },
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
    "qwen3 with keys that change nothing": SIZES
    | {
        "model_type": "qwen3",
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "attn_factor": 0.88},
        "original_max_position_embeddings": 128,  # but for this one
        "mlp_bias": True,
        "rope_interleaved": True,
        "a_key_from_the_future": 1,
    },
    "mistral": SIZES | {"model_type": "mistral", "sliding_window": 21, "attention_bias": True},
    "qwen2": SIZES | {"model_type": "qwen2", "attention_bias": False},
    "ministral 3": SIZES
    | {
        "model_type": "ministral3",
        "max_position_embeddings": 400,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 8.0,
            "original_max_position_embeddings": 50,
            "llama_4_scaling_beta": 0.1,
        },
    },
    "phi-3": PHI | {"sliding_window": 47},
    "phi-4 mini": PHI
    | {
        "partial_rotary_factor": 0.75,
        "tie_word_embeddings": True,
        "max_position_embeddings": 8192,
        "original_max_position_embeddings": 300,
        "rope_scaling": {"type": "longrope", "short_factor": [1, 1.1, 1.5, 2, 3, 4], "long_factor": [9] * 6},
    },
    "gemma 3": GEMMA
    | {
        "model_type": "gemma3_text",
        "layer_types": None,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 17,
        "rope_local_base_freq": 300.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma 4": GEMMA
    | {
        "model_type": "gemma4_text",
        "hidden_size_per_layer_input": 0,
        "head_dim": 6,
        "global_head_dim": 8,  # Scores are not scaled, so wider heads would magnify rounding.
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "final_logit_softcapping": 3.0,
        "use_bidirectional_attention": "vision",
    },
    "gemma 4 unified": GEMMA
    | {
        "model_type": "gemma4_unified_text",
        "head_dim": 6,
        "per_layer_config": {"01": {"head_dim": 8}, "03": {"head_dim": 8}},
    },
}
