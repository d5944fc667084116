import json

import pytest
import transformers
from tokenizers import Tokenizer, processors

from peerd.engine.chat.model_text import load_text
from peerd.protocol.errors import InvalidRequest, SetupError
from peerd.protocol.requests.chat import ChatMessage
from peerd.protocol.requests.options import Options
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
        "  {% if loop.index == 2 %}{% break %}{% endif %}\n{% endfor %}"
    )
    assert_same_as_transformers(tmp_path)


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
        ("{{ messages.append(1) }}", "unsafe"),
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
