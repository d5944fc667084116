"""Tiny embedding models with random weights, in the files that sentence-transformers reads."""

import json
import string

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WIDTH, MAX_TOKENS = 16, 24
OPENING, CLOSING = 2, 3
TEXTS = ["a cat", "The Dog sat", " two  spaces ", "", "ünknown 猫", "one more text, longer than the rest"]

_SIZES = {"vocab_size": 128, "hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
_FAMILIES = {
    "bert": {"intermediate_size": 32, "max_position_embeddings": 40, "initializer_range": 0.3},
    "roberta": {"intermediate_size": 32, "max_position_embeddings": 40, "initializer_range": 0.3},
    "qwen3": {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 8, "initializer_range": 0.3},
    "t5": {"d_ff": 32, "d_kv": 8},
}


def write(file, content):
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(content))


def amend(file, **settings):
    write(file, json.loads(file.read_text()) | settings)


def save_plain_encoder(folder, family="bert", framed=True, **tokenizer_settings):
    """Each letter is a token."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_SIZES, **_FAMILIES[family], pad_token_id=1)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    letters = string.ascii_letters
    tokens = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", *letters, *(f"##{letter}" for letter in letters)]
    tokenizer = Tokenizer(models.WordPiece({token: id for id, token in enumerate(tokens)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    if framed:
        tokenizer.post_processor = processors.BertProcessing(("[SEP]", CLOSING), ("[CLS]", OPENING))
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {"unk_token": "[UNK]", "pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    kind = {"tokenizer_class": "PreTrainedTokenizerFast"}
    write(folder / "tokenizer_config.json", kind | special | tokenizer_settings)
    return folder


def save_encoder(folder, pooling=None, steps=("Normalize",), transformer=None, model=None, **plain):
    """A step is a module's name, or the settings of a Dense."""
    save_plain_encoder(folder, **plain)
    kinds = ["Transformer", "Pooling", *(step if isinstance(step, str) else "Dense" for step in steps)]
    modules = [
        {"idx": at, "name": str(at), "path": f"{at}_{kind}" if at else ""}
        | {"type": f"sentence_transformers.models.{kind}"}
        for at, kind in enumerate(kinds)
    ]
    write(folder / "modules.json", modules)
    write(folder / "sentence_bert_config.json", {"max_seq_length": MAX_TOKENS} | (transformer or {}))
    write(folder / "1_Pooling/config.json", {"word_embedding_dimension": WIDTH} | (pooling or {}))
    if model:
        write(folder / "config_sentence_transformers.json", model)
    for at, dense in enumerate(steps, 2):
        if isinstance(dense, dict):
            write(folder / f"{at}_Dense/config.json", dense)
            shape = (dense["out_features"], dense["in_features"])
            shapes = {"linear.weight": shape}
            shapes |= {"linear.bias": shape[:1]} if dense.get("bias", True) else {}
            shapes |= {"residual.weight": shape} if dense.get("use_residual") else {}
            weights = {name: torch.randn(size) / 4 for name, size in shapes.items()}
            save_file(weights, folder / f"{at}_Dense/model.safetensors")
    return folder
