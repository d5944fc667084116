"""Checkpoints, blocks, sampler and tokenizer. Synchronous, and free of networking."""
