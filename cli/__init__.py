"""`peerd` and `swarmctl`: parse, call, print.

`serve.py` is `peerd`, and `commands/` is `swarmctl`. They may import `daemon`, `client` and `protocol`.
"""
