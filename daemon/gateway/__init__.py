"""The HTTP gateway: OpenAI's API, a live page and metrics. See `docs/http.md`."""
