"""The llama.cpp engine: a span of a GGUF model on an unpatched llama.cpp, in a child process.

Each line may import those above it.

    messages, sizes          what the two processes tell each other; how the cache is shared out
    inside/                  the child, which alone imports `llama_cpp`; its C++ is in `src/`
    installation, child      the package that it needs; starting it, calling it, noticing its death
    devices                  the GPUs that it can use
    cuttable                 the architectures that may be cut
    renumbering, excerpt     a span as a shorter model, and the file that llama.cpp reads that from
    costs, offload           what a span takes, and which of that stays in RAM
    supervisor, backend      a loaded span
    loading                  from a checkpoint to it
"""

from peerd.engine.llamacpp.devices import gpus
from peerd.engine.llamacpp.installation import install_line, install_line_for, unavailable
from peerd.engine.llamacpp.messages import Gpu

__all__ = ["Gpu", "gpus", "install_line", "install_line_for", "unavailable"]
