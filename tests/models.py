"""Models for tests: the names of real ones, and a tiny random one that is saved in a moment."""

import json
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2_MODEL = "distilbert/distilgpt2"

TINY_VOCABULARY = 320
START_TOKEN, END_TOKEN = "<|im_start|>", "<|im_end|>"  # ids 0 and 1
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role not in ('system', 'user', 'assistant') %}"
    "{{ raise_exception('unknown role ' + message.role) }}"
    "{% endif %}"
    "{{ bos_token + message.role + '\\n' + message.content + eos_token + '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token + 'assistant\\n' }}{% endif %}"
)
_CORPUS = (
    "Once upon a time the user asked the assistant a question, and the system gave an answer. "
    "The capital of France is Paris. The quick brown fox jumps over the lazy dog, again and again."
)


def save_tiny_llama(folder: Path, *, blocks=6, seed=0, tied=True, sharded=False, **settings) -> Path:
    """Saves a random Llama in bfloat16, without importing torch. `settings` go into its config.

    A `sharded` one has a file for each block, one for the embedding and one for the head.
    """
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": blocks,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "vocab_size": TINY_VOCABULARY,
        "tie_word_embeddings": tied,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "torch_dtype": "bfloat16",
    } | settings
    save_tiny_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": config["eos_token_id"]}))

    random = np.random.default_rng(seed)
    files, index = {}, {}
    for part, shapes in _shapes(config).items():
        file = f"{part}.safetensors" if sharded else "model.safetensors"
        for name, shape in shapes.items():
            noise = random.standard_normal(shape, np.float32)
            files.setdefault(file, {})[name] = noise * 0.1 + (len(shape) == 1)
            index[name] = file
    for file, tensors in files.items():
        _save_bfloat16(folder / file, tensors)
    if sharded:
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": index})
        )
    return folder


def save_tiny_tokenizer(folder: Path) -> None:
    """A byte-level tokenizer of `TINY_VOCABULARY` tokens, with a chat template."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=TINY_VOCABULARY,
        special_tokens=[START_TOKEN, END_TOKEN],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": START_TOKEN,
        "eos_token": END_TOKEN,
        "chat_template": CHAT_TEMPLATE,
    }
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _shapes(config):
    width, inner = config["hidden_size"], config["intermediate_size"]
    cached = width // config["num_attention_heads"] * config["num_key_value_heads"]
    block = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (cached, width),
        "self_attn.v_proj": (cached, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    parts = {"embedding": {"model.embed_tokens.weight": (config["vocab_size"], width)}}
    for index in range(config["num_hidden_layers"]):
        parts[f"block-{index}"] = {f"model.layers.{index}.{name}.weight": s for name, s in block.items()}
    parts["head"] = {"model.norm.weight": (width,)}
    if not config["tie_word_embeddings"]:
        parts["head"]["lm_head.weight"] = (config["vocab_size"], width)
    return parts


def _save_bfloat16(path, tensors):
    """Written here because safetensors saves bfloat16 only from torch."""
    header, data = {"__metadata__": {"format": "pt"}}, bytearray()
    for name, values in tensors.items():
        start = len(data)
        data += (values.view(np.uint32) >> 16).astype("<u2").tobytes()
        header[name] = {"dtype": "BF16", "shape": values.shape, "data_offsets": [start, len(data)]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    path.write_bytes(len(encoded).to_bytes(8, "little") + encoded + data)
