"""The benchmark in which a peer is a machine. `python -m bench.machines --help` states its method."""
