"""`peerd` and `swarmctl`: parse, call, print."""
