"""Models whose files come from the swarm's members, and are offered to them."""
