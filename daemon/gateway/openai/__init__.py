"""OpenAI's API: the fields of its requests, and the shapes of its replies.

The gateway's `app` mounts it, and the rest of the gateway knows nothing of it.
"""
