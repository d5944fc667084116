"""GGUF files: reads them, and gives their weights, and a config and tokenizer as transformers has them."""
