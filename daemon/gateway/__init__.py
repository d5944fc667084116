"""The HTTP gateway: OpenAI's, Anthropic's and Ollama's APIs, a live page and metrics. See `docs/http.md`."""
