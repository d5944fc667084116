"""What a checkpoint says about the choice of tokens and the end of an answer."""

import json

import pytest

from peerd.protocol.errors import SetupError
from peerd.protocol.model import Ban, Sampling
from tests.engine.driving import checkpoint_of
from tests.models import END_TOKEN, save_tiny_llama


def info_with(folder, settings, **config):
    path = save_tiny_llama(folder, blocks=1, **config) / "generation_config.json"
    path.unlink() if settings is None else path.write_text(json.dumps(settings))
    return checkpoint_of(folder).info


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"eos_token": END_TOKEN}},
        {"tokenizer_config.json": {"eos_token": "x", "added_tokens_decoder": {"1": {"content": "x"}}}},
        {"tokenizer_config.json": {}, "special_tokens_map.json": {"eos_token": {"content": END_TOKEN}}},
    ],
)
def test_the_tokenizers_end_token_ends_an_answer_though_no_config_names_it(tmp_path, files):
    save_tiny_llama(tmp_path, blocks=1, eos_token_id=7)
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    assert checkpoint_of(tmp_path).info.end_tokens == {1, 7}


def test_settings_left_in_the_config_count_only_without_a_generation_config(tmp_path):
    left = {"temperature": 0.5, "top_k": 50, "do_sample": False, "suppress_tokens": [4]}
    assert info_with(tmp_path, None, **left).sampling == Sampling(0.5, bans=(Ban((4,)),))
    assert info_with(tmp_path, {}, **left).sampling == Sampling()


def test_bans_stops_and_penalties_are_taken(tmp_path):
    settings = {"suppress_tokens": [4], "begin_suppress_tokens": [5], "bad_words_ids": [[1], [6], [7, 8, 9]]}
    settings |= {"stop_strings": "Q:", "min_new_tokens": 3, "typical_p": 0.9, "presence_penalty": 1.5}
    info = info_with(tmp_path, settings)
    bans = (Ban((4, 6)), Ban((5,), within=1), Ban((9,), after=(7, 8)))
    assert info.sampling == Sampling(typical_p=0.9, presence_penalty=1.5, bans=bans)
    assert (info.stops, info.min_new_tokens) == (("Q:",), 3)


def test_what_changes_tokens_and_is_not_applied_is_named_in_one_warning(tmp_path, capsys):
    info_with(tmp_path, {"num_beams": 1, "min_length": 0, "forced_eos_token_id": None, "max_length": 20})
    info_with(tmp_path, {"num_beams": 4, "no_repeat_ngram_size": 3, "forced_eos_token_id": 0})
    [warning] = "".join(capsys.readouterr()).splitlines()
    assert "num_beams, no_repeat_ngram_size, forced_eos_token_id" in warning


def test_a_bad_setting_is_named_with_its_file(tmp_path):
    with pytest.raises(SetupError, match=r"generation_config\.json is not valid.*suppress_tokens"):
        info_with(tmp_path, {"suppress_tokens": "all"})
