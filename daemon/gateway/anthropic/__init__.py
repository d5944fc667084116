"""Anthropic's Messages API. The gateway's `app` mounts it, and nothing else knows it."""
