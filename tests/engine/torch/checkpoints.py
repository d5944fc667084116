"""Tiny random models of each family, with the settings and tensor names of its published checkpoints."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.models import TINY_VOCABULARY, save_tiny_tokenizer

BLOCKS = 4
WINDOW = 6

SMALL = {
    "vocab_size": TINY_VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": BLOCKS,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
    "pad_token_id": None,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
DENSE = {"num_key_value_heads": 2, "intermediate_size": 64, "max_position_embeddings": 256}
GROUPED = DENSE | {"head_dim": 8}
SLIDING = GROUPED | {"sliding_window": WINDOW}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
GEMMA3 = SLIDING | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
LATENT = {
    "q_lora_rank": 16,
    "kv_lora_rank": 12,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 8,
}
DELTA = {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
}
SSM = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 8}

# By name: the model type and its settings.
FAMILIES = {
    "llama": ("llama", GROUPED),
    "qwen2": (
        "qwen2",
        DENSE | {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 2},
    ),
    "qwen3": ("qwen3", GROUPED | {"tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3_moe", GROUPED | EXPERTS | {"num_experts": 4}),
    "mistral": ("mistral", SLIDING),
    "mixtral": ("mixtral", GROUPED | {"num_local_experts": 4}),
    "gemma2": ("gemma2", SLIDING),
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma4": ("gemma4_text", SLIDING | {"hidden_size_per_layer_input": 0, "global_head_dim": 16}),
    "phi3": ("phi3", DENSE | {"sliding_window": WINDOW, "original_max_position_embeddings": 256}),
    "gpt2": ("gpt2", {}),
    "gpt_neox": ("gpt_neox", {"intermediate_size": 64}),
    "bloom": ("bloom", {}),
    "falcon-7b": ("falcon", {}),
    "falcon-40b": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "falcon-rw": ("falcon", {"alibi": True, "multi_query": False, "parallel_attn": False, "bias": True}),
    "gpt_oss": (
        "gpt_oss",
        SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2, "rope_scaling": YARN},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        DENSE
        | EXPERTS
        | LATENT
        | {"num_key_value_heads": 4, "first_k_dense_replace": 1, "n_routed_experts": 4, "n_group": 2}
        | {"topk_group": 1, "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "granite": ("granite", DENSE | {"embedding_multiplier": 3.0, "logits_scaling": 2.0}),
    "olmo2": ("olmo2", DENSE),
}
RECURRENT = {
    "qwen3_5": ("qwen3_5_text", GROUPED | DELTA),
    "lfm2": ("lfm2", DENSE | {"layer_types": ["conv", "conv", "full_attention", "conv"]}),
    "mamba": ("mamba", {"state_size": 8}),
    "mamba2": ("mamba2", {"state_size": 8, "num_heads": 8, "head_dim": 8, "n_groups": 1, "chunk_size": 8}),
    "falcon_h1": ("falcon_h1", GROUPED | SSM),
}


def save_family(folder, name, **changes):
    model_type, settings = (FAMILIES | RECURRENT).get(name, (name, {}))
    config = transformers.AutoConfig.for_model(
        model_type, **json.loads(json.dumps(SMALL | settings | changes))
    )
    return save_random(folder, config)


def save_random(folder, config):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # Norms and biases start as constants, under which a mix-up would not show.
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    save_tiny_tokenizer(folder)
    return folder


def whole_model(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, use_kernels=False, **options
    )


def edit_config(folder, change):
    path = folder / "config.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(change(tensors), path, {"format": "pt"})


def shard(folder, file_of):
    tensors = load_file(folder / "model.safetensors")
    index = {name: f"{file_of(name)}.safetensors" for name in tensors}
    for file in set(index.values()):
        save_file({name: tensors[name] for name in index if index[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    (folder / "model.safetensors").unlink()
