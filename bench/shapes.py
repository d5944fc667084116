"""Saves a few blocks of a big model's real width, with random weights: `python -m bench.shapes NAME`.

It prints a folder for `bench.speed --model`. The vocabulary is SmolLM2's, so that the head does not outweigh
so few blocks. The embeddings are large beside the blocks' outputs and the head is not tied to them, so each
token leads to a different one, and they spread over the experts.
"""

import shutil
from pathlib import Path
from typing import Any

import torch
import transformers

from bench.llama.build import HOME, model_folder
from bench.report import parser_for

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMON = {"vocab_size": 49152, "tie_word_embeddings": False, "bos_token_id": 1, "eos_token_id": 2}


def _attention(width: int, heads: int, cache_heads: int, head_size: int) -> dict[str, int]:
    return {
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": cache_heads,
        "head_dim": head_size,
    }


SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-30b-a3b": _attention(2048, 32, 4, 128)
    | {"model_type": "qwen3_moe", "num_hidden_layers": 2, "intermediate_size": 6144, "norm_topk_prob": True}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "gpt-oss-20b": _attention(2880, 64, 8, 64)
    | {"model_type": "gpt_oss", "num_hidden_layers": 2, "intermediate_size": 2880, "sliding_window": 128}
    | {"num_local_experts": 32, "num_experts_per_tok": 4},
    "gemma-3-27b": _attention(5376, 32, 16, 128)
    | {"model_type": "gemma3_text", "num_hidden_layers": 2, "intermediate_size": 21504}
    | {"sliding_window": 1024, "query_pre_attn_scalar": 168, "tie_word_embeddings": True},
    "qwen3.5-9b": _attention(4096, 16, 4, 256)
    | {"model_type": "qwen3_5_text", "num_hidden_layers": 4, "intermediate_size": 12288}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32},
}


def save(name: str) -> Path:
    folder = HOME / "shapes" / name
    if not folder.exists():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(**COMMON | SHAPES[name])
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.to_empty(device="cpu").tie_weights()
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.data.fill_(0.5)
            else:
                parameter.data.uniform_(-0.02, 0.02)
        model.get_input_embeddings().weight.data.uniform_(-2, 2)
        partial = folder.with_name(f"{name}.partial")
        model.save_pretrained(partial)
        for file in model_folder(TOKENIZER).glob("tokenizer*.json"):
            shutil.copy(file, partial)
        partial.rename(folder)
    return folder


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("name", choices=SHAPES)
    print(save(parser.parse_args().name))
