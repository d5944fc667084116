"""Runs an embedding model whole, on the CPU, as sentence-transformers would.

`recipe.py` reads what the checkpoint states, `inputs.py` makes batches of tokens, `encoder.py` runs them, and
`head.py` turns each input's hidden states into one vector. The first two do not import torch.
"""
