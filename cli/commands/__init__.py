"""`swarmctl`'s commands, which `group.py` gathers.

They share the modules above them, which import no command.
"""
