"""The swarm as a transformers model. See `docs/research.md`."""
