"""A tiny model that recites. Each token depends only on the one before, and its template ends in a cue."""

import json
from itertools import pairwise

from tokenizers import Tokenizer

from tests.dialects import template
from tests.models import END_TOKEN, TINY_VOCABULARY, save_tiny_llama

ANSWER, THOUGHT, ARGUMENTS = "Sunny in Köln today!", "Hmm, clouds?", {"city": "Köln"}

_ANSWER = ["Sunny", " in Köln", " today!", END_TOKEN]
_CALL = ['\n{"name": "weather", ', '"arguments": {"city": "Kö', 'ln"}}\n']
_SCRIPTS = [
    ["<answer>", *_ANSWER],
    ["<think>", "Hmm,", " clouds?", "</think>", *_ANSWER],
    ["<call>", "<tool_call>", *_CALL, "</tool_call>", END_TOKEN],
]
_CUE = (
    "{% if tools and messages[-1].role == 'user' %}<call>"
    "{% elif thinking is true %}<think>{% else %}<answer>{% endif %}{# </think> #}"
)


def save_scripted_model(folder, scripts=_SCRIPTS, blocks=2):
    """By default it calls `weather` if a user's turn comes with tools, or else answers, thinking if asked."""
    tokens = list(dict.fromkeys(token for script in scripts for token in script))
    save_tiny_llama(folder, blocks=blocks, tied=False, vocab_size=TINY_VOCABULARY + 64)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    # The decoder reads an added token as it does the others, in its own spelling of bytes.
    spelt = {token: token.replace("ö", "Ã¶").replace(" ", "Ġ").replace("\n", "Ċ") for token in tokens}
    tokenizer.add_tokens([spelt[token] for token in tokens if token != END_TOKEN])
    tokenizer.save(str(folder / "tokenizer.json"))

    from safetensors.torch import load_file, save_file

    weights = load_file(folder / "model.safetensors")
    embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    for script in scripts:
        for token, following in pairwise(script):
            embedding[tokenizer.token_to_id(spelt[token]), tokens.index(token)] = 1000
            head[tokenizer.token_to_id(spelt[following]), tokens.index(token)] = 10
    save_file(weights, folder / "model.safetensors")
    settings, chat = (
        folder / "tokenizer_config.json",
        template("hermes").partition("{% if thinking")[0] + _CUE,
    )
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"chat_template": chat}))
    return folder
