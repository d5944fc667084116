"""How the swarm is doing: its status, and the judgements of `swarmctl doctor` and `drill`.

It may import every room but `wire` and `span`.
"""
