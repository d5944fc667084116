"""Tiny random models, in memory, and short ways to run them."""

import numpy as np

from peerd.engine import native
from peerd.engine.backend import Segment
from peerd.protocol.model import Blocks

CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 3,
    "vocab_size": 131,
    "hidden_size": 78,
    "intermediate_size": 101,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "rms_norm_eps": 1e-3,
    "rope_theta": 5000.0,
    "tie_word_embeddings": False,
}
# Changes to it that, between them, use all that a block can have. Windows lie on both sides of a chunk.
QWEN3_WITH_EVERYTHING = {
    "model_type": "qwen3",
    "attention_bias": True,
    "use_sliding_window": True,
    "sliding_window": 260,
    "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
    "max_window_layers": 0,
}
QWEN2_WITH_A_WINDOW = {
    "model_type": "qwen2",
    "use_sliding_window": True,
    "sliding_window": 21,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_theta": 1e6,
}
WHOLE = Blocks(0, 3)
EXACT, INT8, INT4 = native.Formats(), native.Formats("int8"), native.Formats("int4")
HALF_CACHE = native.Formats(cache_dtype="float16")
FORMATS = {"exact": EXACT, "half cache": HALF_CACHE, "int8": INT8, "int4": INT4}


class RandomWeights:
    def __init__(self, dtype="bfloat16", **changes):
        self.config = config = CONFIG | changes
        self.dtype = dtype
        self.reads = []
        width, inner, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
        queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
        block = {
            "input_layernorm": (width,),
            "post_attention_layernorm": (width,),
            "self_attn.q_proj": (queries, width),
            "self_attn.k_proj": (keys, width),
            "self_attn.v_proj": (keys, width),
            "self_attn.o_proj": (width, queries),
            "mlp.gate_proj": (inner, width),
            "mlp.up_proj": (inner, width),
            "mlp.down_proj": (width, inner),
        }
        if config["model_type"] == "qwen3":
            block |= {"self_attn.q_norm": (size,), "self_attn.k_norm": (size,)}
        shapes = {"model.embed_tokens": (config["vocab_size"], width), "model.norm": (width,)}
        if not config["tie_word_embeddings"]:
            shapes["lm_head"] = shapes["model.embed_tokens"]
        for index in range(config["num_hidden_layers"]):
            shapes |= {f"model.layers.{index}.{part}": shape for part, shape in block.items()}
        random = np.random.default_rng(0)
        self.tensors = {f"{name}.weight": self._draw(random, shape) for name, shape in shapes.items()}
        biased = ("q_proj", "k_proj", "v_proj") if config["model_type"] == "qwen2" else ()
        biased += ("q_proj", "k_proj", "v_proj", "o_proj") if config.get("attention_bias") else ()
        biased += ("gate_proj", "up_proj", "down_proj") if config.get("mlp_bias") else ()
        for name, shape in shapes.items():
            if name.endswith(biased):
                self.tensors[f"{name}.bias"] = self._draw(random, (shape[0], 16))[:, 0].copy()

    def _draw(self, random, shape):
        values = random.normal(len(shape) == 1, 1.5 * shape[-1] ** -0.5, shape).astype(np.float32)
        if self.dtype == "bfloat16":
            return (values.view(np.uint32) >> 16).astype(np.uint16)
        return values.astype(self.dtype)

    def __contains__(self, name):
        return name in self.tensors

    def describe(self, name):
        values = self.tensors[name]
        return "bfloat16" if values.dtype == np.uint16 else values.dtype.name, values.shape

    def read(self, name, start=0, end=None):
        values = self.tensors[name][start:end]
        self.reads.append((name, values.nbytes))
        return values

    def as_float32(self, name):
        values = self.tensors[name]
        if values.dtype == np.uint16:
            return (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32)


def load(weights, blocks=None, threads=2, variant=None, formats=EXACT):
    blocks = blocks or Blocks(0, weights.config["num_hidden_layers"])
    return native.load(
        weights, blocks, threads=threads, progress=lambda *_: None, variant=variant, formats=formats
    )


def some_ids(count, seed=0):
    return np.random.default_rng(seed).integers(CONFIG["vocab_size"], size=count).tolist()


def step(backend, state, position, ids, hidden=None):
    return backend.forward([Segment(state, position, ids, hidden)])[0]


def logits_of(backend, ids):
    return backend.logits(step(backend, backend.new_state(backend.info.blocks), 0, ids))


def assert_same_bits(actual, expected):
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))
