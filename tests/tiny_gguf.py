"""A tiny random Llama as GGUF files, written by the `gguf` package, and as a model in Ollama's store."""

import hashlib
import json
import tempfile
from functools import cache
from pathlib import Path

import gguf
import numpy as np

from tests.models import CHAT_TEMPLATE, TINY_VOCABULARY, save_tiny_tokenizer

BLOCKS, _WIDTH, _INNER = 4, 128, 256


def save_tiny_gguf(path: Path, kind="Q8_0", *, seed=0, parts=1, **keys) -> Path:
    """Returns its first part. `keys` are more strings for its header, with `__` for a dot."""
    random, stored = np.random.default_rng(seed), gguf.GGMLQuantizationType[kind]
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "llama", split_max_tensors=-(-len(_shapes()) // parts) if parts > 1 else 0)
    _describe(writer)
    for key, value in keys.items():
        writer.add_string(key.replace("__", "."), value)
    for name, shape in _shapes().items():
        values = random.standard_normal(shape, np.float32) * 0.1
        if len(shape) == 1:
            writer.add_tensor(name, values + 1)
        else:
            writer.add_tensor(name, gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path if parts == 1 else path.with_name(f"{path.stem}-00001-of-{parts:05}.gguf")


def put_in_ollama(store: Path, name: str, **layers: bytes) -> None:
    """`name` is the manifest's path, such as registry.ollama.ai/library/tiny/latest."""
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    listed = []
    for kind, data in layers.items():
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs" / f"sha256-{digest}").write_bytes(data)
        listed.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
    (manifest := store / "manifests" / name).parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))


def spoil(path: Path, offset: int) -> None:
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def _describe(writer):
    writer.add_block_count(BLOCKS)
    writer.add_context_length(2048)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_INNER)
    writer.add_head_count(2)
    writer.add_head_count_kv(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(10000.0)
    model = _tokenizer()
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(model["vocab"], key=model["vocab"].get))
    writer.add_token_types([gguf.TokenType.CONTROL] * 2 + [gguf.TokenType.NORMAL] * (TINY_VOCABULARY - 2))
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    writer.add_chat_template(CHAT_TEMPLATE)


@cache
def _tokenizer():
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_tokenizer(Path(folder))
        return json.loads(Path(folder, "tokenizer.json").read_text())["model"]


def _shapes():
    square, narrow, wide = (_WIDTH, _WIDTH), (_WIDTH // 2, _WIDTH), (_INNER, _WIDTH)
    block = {"attn_norm": (_WIDTH,), "attn_q": square, "attn_k": narrow, "attn_v": narrow}
    block |= {"attn_output": square, "ffn_norm": (_WIDTH,), "ffn_gate": wide, "ffn_up": wide}
    block["ffn_down"] = wide[::-1]
    blocks = {f"blk.{index}.{name}.weight": s for index in range(BLOCKS) for name, s in block.items()}
    return {"token_embd.weight": (TINY_VOCABULARY, _WIDTH), **blocks, "output_norm.weight": (_WIDTH,)}
