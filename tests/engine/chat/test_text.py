import json

import pytest
import transformers
from tokenizers import Tokenizer, processors

from peerd.engine.chat.model_text import load_text
from peerd.protocol.errors import InvalidRequest, SetupError
from peerd.protocol.requests.chat import ChatMessage
from peerd.protocol.requests.options import Options, check_options
from tests.dialects import WEATHER
from tests.engine.driving import checkpoint_of
from tests.models import CHAT_MODEL, GPT2_MODEL, START_TOKEN, save_tiny_llama

TEXTS = ["", "Hello, world .", " in  1984\n\n2. x", "你好 👩‍👩‍👧 café\r\n", "a<|im_end|>b<|endoftext|> <new>"]
TURNS = [("system", "Be <brief> & é."), ("user", "Add  12\n\n3 🙂"), ("assistant", "15"), ("user", "Why?")]


def tiny_with(folder, **settings):
    path = save_tiny_llama(folder, blocks=1) / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return folder


def assert_same_as_transformers(model, chat=True):
    checkpoint = checkpoint_of(model)
    text = load_text(checkpoint)
    reference = transformers.AutoTokenizer.from_pretrained(checkpoint.files["config.json"].parent)
    for sample in TEXTS:
        ids = reference.encode(sample)
        assert text.encode(sample, first=True) == ids
        assert text.encode(sample, first=False) == reference.encode(sample, add_special_tokens=False)
        assert text.decode(ids) == reference.decode(ids, skip_special_tokens=True)
    for turns in (TURNS, TURNS[1:2]) if chat else ():
        messages = [{"role": role, "content": content} for role, content in turns]
        expected = reference.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        prompt, _ = text.render_chat([ChatMessage(*turn) for turn in turns], Options())
        assert text.encode(prompt, first=False) == expected


@pytest.mark.parametrize("model", [CHAT_MODEL, GPT2_MODEL])
def test_real_models_give_the_ids_of_transformers(model):
    assert_same_as_transformers(model, chat=model == CHAT_MODEL)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"add_bos_token": True},
        {"add_eos_token": True},
        {"clean_up_tokenization_spaces": True},
        {"extra_special_tokens": {"turn_token": START_TOKEN}, "chat_template": "a{{ turn_token }}"},
        {"extra_special_tokens": {"turn_token": "<new>"}, "chat_template": "a{{ turn_token }}"},
        {"pad_token": "<new>"},
        {"tokenizer_class": "Qwen2Tokenizer"},
        {"chat_template": [{"name": "tools", "template": "x"}, {"name": "default", "template": "y"}]},
    ],
    ids=str,
)
def test_tokenizer_settings_mean_what_they_do_to_transformers(tmp_path, settings):
    assert_same_as_transformers(tiny_with(tmp_path, **settings))


def test_a_template_file_with_the_extensions_of_transformers(tmp_path):
    (tiny_with(tmp_path) / "chat_template.jinja").write_text(
        "{% for m in messages %}\n  {% generation %}{{ m | tojson }}{% endgeneration %}\n"
        "  {% if loop.last %}{% break %}{% endif %}\n{% endfor %}"
    )
    assert_same_as_transformers(tmp_path)


def test_a_named_template_for_tools_is_used_and_leaves_the_digest_alone(tmp_path):
    (tiny_with(tmp_path) / "chat_template.jinja").write_text("plain {{ messages[0].content }}")
    digest = checkpoint_of(tmp_path).info.manifest.digest
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text(
        "{{ tools[0].function.name }} {% for message in messages %}{{ message.content }}"
        "{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
        "{% endfor %}"
    )
    checkpoint = checkpoint_of(tmp_path)
    assert checkpoint.info.manifest.digest == digest
    text, chat = load_text(checkpoint), [ChatMessage("user", "Hi")]
    options = check_options({"tools": [WEATHER]})
    assert text.render_chat(chat, options)[0] == f"{options.tools[0].name} Hi"
    assert text.render_chat(chat, Options())[0] == "plain Hi"


def test_only_the_first_text_gets_the_start_token(tmp_path):
    path = str(tiny_with(tmp_path) / "tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{START_TOKEN} $A", special_tokens=[(START_TOKEN, 0)]
    )
    tokenizer.save(path)
    text = load_text(checkpoint_of(tmp_path))
    assert text.encode("Hi", first=True) == [0, *text.encode("Hi", first=False)]
    assert_same_as_transformers(tmp_path)


def test_half_a_character_decodes_as_a_replacement_and_does_not_encode(tiny):
    text = load_text(checkpoint_of(tiny))
    assert text.decode(text.encode("a🙂", first=True)[:-1]) == "a\ufffd"
    with pytest.raises(InvalidRequest, match="not valid Unicode"):
        text.encode("a\ud83d", first=True)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "refused"),
        ("{{ messages.clear() }}", "unsafe"),
    ],
)
def test_a_template_that_is_absent_or_refuses_is_an_invalid_request(tmp_path, template, message):
    text = load_text(checkpoint_of(tiny_with(tmp_path, chat_template=template)))
    with pytest.raises(InvalidRequest, match=message):
        text.render_chat([ChatMessage("user", "Hi")], Options())


def test_a_damaged_tokenizer_is_named(tmp_path):
    (tiny_with(tmp_path) / "tokenizer.json").write_text("{")
    with pytest.raises(SetupError, match=r"tokenizer\.json is not valid"):
        load_text(checkpoint_of(tmp_path))
