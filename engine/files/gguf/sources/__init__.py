"""Where a GGUF model's bytes come from, and how they are checked: a disk, Ollama's store or the Hub."""
