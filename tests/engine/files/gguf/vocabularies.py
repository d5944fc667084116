"""Metadata of GGUF tokenizers, real and tiny, and the text side of a model that has one."""

import json
import tempfile
from pathlib import Path
from unittest import mock

from safetensors.numpy import save
from tokenizers import pre_tokenizers

from bench.llama.build import source
from peerd.engine.chat import model_text
from peerd.engine.files.gguf.header import read_header
from peerd.engine.files.gguf.text_files import text_files
from peerd.engine.files.gguf.vocabulary import Kind
from peerd.protocol.requests.chat import ChatMessage
from peerd.protocol.requests.options import Options
from tests.engine.driving import checkpoint_of

LETTERS = sorted(pre_tokenizers.ByteLevel.alphabet())
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def shipped_path(name):
    return source() / "models" / f"ggml-vocab-{name}.gguf"


def shipped(name):
    data = shipped_path(name).read_bytes()
    return read_header(lambda start, end: data[start:end], len(data), name).metadata


def ggml(**keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def byte_level(extra=None, **keys):
    """`extra` gives the kind of each token from 257 on."""
    kinds = dict.fromkeys([*LETTERS, "ab"], Kind.NORMAL) | (extra or {})
    tokens, types = list(kinds), list(map(int, kinds.values()))
    return ggml(model="gpt2", pre="gpt-2", tokens=tokens, token_type=types, merges=["a b"]) | ggml(**keys)


def sentencepiece(extra=None, **keys):
    """Earlier tokens have better scores."""
    kinds = {"<unk>": Kind.UNKNOWN, "<s>": Kind.CONTROL, "</s>": Kind.CONTROL}
    kinds |= dict.fromkeys(BYTES, Kind.BYTE) | dict.fromkeys(["bc", "ab", "▁a", *"▁abc"], Kind.NORMAL)
    kinds |= extra or {}
    tokens, types = list(kinds), list(map(int, kinds.values()))
    scores = [-float(token) for token in range(len(tokens))]
    return ggml(model="llama", tokens=tokens, token_type=types, scores=scores) | ggml(**keys)


def opened(metadata):
    """The model's `ModelInfo` and `ModelText`, which must load without transformers."""
    files = text_files("model.gguf", metadata)
    config = {"num_hidden_layers": 1, "vocab_size": len(metadata["tokenizer.ggml.tokens"])}
    files |= {"config.json": json.dumps(config).encode(), "model.safetensors": save({})}
    refusing = mock.patch.object(model_text, "_from_transformers", side_effect=AssertionError)
    with tempfile.TemporaryDirectory() as folder, refusing:
        for name, data in files.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(data)
        checkpoint = checkpoint_of(folder)
        return checkpoint.info, model_text.load_text(checkpoint)


def spelled(metadata, prompt, first=False):
    ids = opened(metadata)[1].encode(prompt, first=first)
    return [metadata["tokenizer.ggml.tokens"][token] for token in ids]


def greeting(text, options=None):
    return text.render_chat([ChatMessage("user", "Hi")], options or Options())[0]
