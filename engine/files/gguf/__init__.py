"""GGUF files: their weights, and a config and tokenizer as transformers has them."""
