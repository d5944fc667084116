"""A GGUF model's metadata and tensors without a file, to change at will."""

from types import SimpleNamespace
from typing import NamedTuple

import gguf
import numpy as np

from peerd.engine.files.generation_config import GenerationConfig
from peerd.engine.files.gguf.config import config_of
from peerd.engine.files.gguf.contents import Contents, Tensor
from peerd.engine.files.gguf.weights import GgufWeights
from peerd.engine.files.model_config import describe_model
from peerd.protocol.model import Manifest

NAME = "model.gguf"


class InMemory(NamedTuple):
    metadata: dict
    tensors: dict  # the type and the array of each; a block type's is of bytes

    @property
    def contents(self):
        def shape(kind, values):
            if values.dtype != np.uint8:
                return values.shape
            return gguf.quant_shape_from_byte_shape(values.shape, gguf.GGMLQuantizationType[kind])

        tensors = {
            name: Tensor(each[0], shape(*each), 0, 0, each[1].nbytes) for name, each in self.tensors.items()
        }
        return Contents(self.metadata, tensors)

    @property
    def config(self):
        return config_of(NAME, self.contents)

    def weights(self, reads=None):
        """Each read adds its tensor and its size to `reads`."""

        def read(name, start, end):
            if reads is not None:
                reads.append((name, end - start))
            return self.tensors[name][1].reshape(-1).view(np.uint8)[start:end].copy()

        return GgufWeights(self.config, self.contents, read)

    def checkpoint(self):
        """As much of one as the engines look at."""
        info = describe_model(Manifest(NAME, None, {}), self.config, GenerationConfig())
        return SimpleNamespace(config=self.config, info=info, weights=lambda _: self.weights())

    def changed(self, keys=(), tensors=()):
        """None removes one. Keys may have {} for the architecture, and tensors are arrays of float32."""
        architecture = self.metadata["general.architecture"]
        metadata = self.metadata | {key.format(architecture): value for key, value in dict(keys).items()}
        tensors = self.tensors | {name: ("F32", values) for name, values in dict(tensors).items()}
        return InMemory(
            {key: value for key, value in metadata.items() if value is not None},
            {name: each for name, each in tensors.items() if each[1] is not None},
        )

    def respelled(self, *pairs):
        """Replaces text in the keys, the architecture and the tensors' names."""

        def respell(text):
            for old, new in pairs:
                text = text.replace(old, new)
            return text

        metadata = {respell(key): value for key, value in self.metadata.items()}
        metadata["general.architecture"] = respell(metadata["general.architecture"])
        return InMemory(metadata, {respell(name): each for name, each in self.tensors.items()})

    def in_types(self, type_of):
        """Also returns the file in float32 that has exactly the same values."""
        narrow, wide = {}, {}
        for name, (_, values) in self.tensors.items():
            kind = gguf.GGMLQuantizationType[type_of(name, values)]
            narrow[name] = kind.name, gguf.quantize(values, kind)
            wide[name] = "F32", gguf.dequantize(narrow[name][1], kind).reshape(values.shape)
        return InMemory(self.metadata, narrow), InMemory(self.metadata, wide)


def plain_llama(blocks=2, width=64, inner=96, vocabulary=131, heads=4):
    shapes = {"token_embd": (vocabulary, width), "output_norm": (width,)}
    block = {"attn_norm": (width,), "ffn_norm": (width,), "ffn_down": (width, inner)}
    block |= {f"ffn_{layer}": (inner, width) for layer in ("gate", "up")}
    block |= {f"attn_{layer}": (width, width) for layer in ("q", "k", "v", "output")}
    shapes |= {f"blk.{index}.{name}": shape for index in range(blocks) for name, shape in block.items()}
    keys = {
        "block_count": blocks,
        "context_length": 512,
        "embedding_length": width,
        "attention.head_count": heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    random = np.random.default_rng(0)
    return InMemory(
        {"general.architecture": "llama"} | {f"llama.{key}": value for key, value in keys.items()},
        {f"{name}.weight": ("F32", random.standard_normal(shape, "f") / 8) for name, shape in shapes.items()},
    )
