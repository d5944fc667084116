"""One peer put together."""
