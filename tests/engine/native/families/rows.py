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
