"""A sequence's cache in the kernel, and what it costs."""
