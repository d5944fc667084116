"""GGUF files: reads them, and shows them as the config, tokenizer and weights of a transformers checkpoint."""
