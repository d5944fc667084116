"""Small chat templates that write tool calls as each family's does, and tiny models that use them."""

import json

from tokenizers import Tokenizer

from tests.models import TINY_VOCABULARY, save_tiny_llama

_NAME, _ARGUMENTS = "{{ call.function.name }}", "{{ call.function.arguments | tojson }}"
_CALLS = {
    "hermes": '<tool_call>\n{"name": "' + _NAME + '", "arguments": ' + _ARGUMENTS + "}\n</tool_call>",
    "llama": '{"name": "' + _NAME + '", "parameters": ' + _ARGUMENTS + "}",
    "mistral-list": "[TOOL_CALLS] [{{ call.function | tojson }}]",
    "mistral-args": "[TOOL_CALLS]" + _NAME + "[CALL_ID]{{ call.id }}[ARGS]" + _ARGUMENTS,
}
DIALECTS = list(_CALLS)
ORDINARY_MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
SPECIAL_MARKERS = ["<|python_tag|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"]

CITY = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Paris", "Köln"]}},
}
WEATHER = {"name": "weather", "description": "Today's weather.", "parameters": CITY}


def template(dialect):
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}"
        "{% for message in messages %}{{ bos_token + message.role + ' ' + message.content }}"
        "{{ message.tool_call_id }}{% for call in message.tool_calls %}" + _CALLS[dialect] + "{% endfor %}"
        "{{ eos_token }}{% endfor %}{{ bos_token }}assistant "
        "{% if thinking is true %}<think>\n{% elif thinking is false %}<think></think>{% endif %}"
    )


def save_tool_model(folder, dialect, *, markers=True, blocks=1):
    """Its head is padded beyond its tokenizer. Without `markers`, it has to spell them."""
    save_tiny_llama(folder, blocks=blocks, vocab_size=TINY_VOCABULARY + 64)
    if markers:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_tokens(ORDINARY_MARKERS)
        tokenizer.add_special_tokens(SPECIAL_MARKERS)
        tokenizer.save(str(folder / "tokenizer.json"))
    settings = folder / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"chat_template": template(dialect)}))
    return folder
