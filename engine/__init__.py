"""Runs a model's blocks. It is synchronous, and imports only `protocol`.

    files/     a model's files
    chat/      its tokenizer, template and grammars
    adapters/  LoRA adapters
    native/    the C++ kernel, and the families that it runs
    llamacpp/  GGUF models on GPUs, and those of every other family
    torch/     every other checkpoint, on transformers
    embedding/ an encoder, run whole
    rewinding/ how a cache that forgets goes back
    hardware/  devices, memory and bandwidth

`choice.py` picks one of the three engines, and `engines.py` loads its `Backend` for `runner.py` to drive.
"""

import os

# Idle OpenMP threads that spin for long take the cores of the next peer on the same machine. The runtime
# reads this when torch is imported, which several modules here can cause.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
