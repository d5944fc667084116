"""One file for each model family, named after its `model_type`. Its `FAMILY` is found with no registry.

A file maps the family's config to `parts`, and their roles to its tensors' names. It computes nothing, and
may import `config_keys`, `parts`, `family` and the families that it builds on.
"""
