"""One file for each model family, named after its `model_type`. Its `FAMILY` is found with no registry,
here or in a folder of related families.

A file maps the family's config to `parts`, and their roles to its tensors' names. It computes nothing, and
may import `config_keys`, `parts`, `family` and the families that it builds on.
"""
