"""Ollama's API. The gateway's `app` mounts it, and nothing else knows it."""
