import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from peerd.client.transcript import Transcript
from peerd.protocol.requests.events import Token
from peerd.protocol.text.streaming import TextStream
from tests.protocol.seeded import seeded

PIECES = ["a", "b", "ab", " ", " a", " the", "\n", "é", "你", "好", "世界", "🙂", "👩‍👧", "\ufffd"]
texts = st.lists(st.sampled_from(PIECES), max_size=10).map("".join)
stop_lists = st.lists(st.lists(st.sampled_from(PIECES[:-1]), min_size=1, max_size=3).map("".join), max_size=3)


def byte_level():
    """Trained so briefly that some tokens end one character and begin the next."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=266, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(["你好世界好你好好 ab the the a"], trainer)
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


def byte_fallback():
    """Llama 2's arrangement, which drops a text's first space and spells rare characters in bytes."""
    words = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "t", "h", "e", "好", "▁a", "ab"]
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("a", "b")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


@pytest.fixture(scope="module", params=[byte_level, byte_fallback])
def tokenizer(request):
    return request.param()


def answer(tokenizer, prompt, ids, stops=(), *, resuming=False):
    """The tokens as an entry sends them, and the final flush. `resuming` changes entry at every token."""
    transcript, sent = Transcript(list(prompt)), []
    stream = TextStream(tokenizer.decode, prompt, stops)
    for token in ids:
        sent.append(Token(token, stream.push(token), bool(stream.held_back)))
        transcript.add(sent[-1])
        if stream.stopped:
            break
        if resuming:
            stream = TextStream(
                tokenizer.decode, transcript.tokens, stops, transcript.unsettled, transcript.shown
            )
    return sent, stream.held_back


def whole_text(*arguments):
    sent, flushed = answer(*arguments)
    return "".join(token.text for token in sent) + flushed


def added_text(tokenizer, prompt, ids):
    return tokenizer.decode(prompt + ids)[len(tokenizer.decode(prompt)) :]


@seeded(200)
@given(texts, texts)
def test_the_pieces_join_to_the_full_decoding(tokenizer, before, text):
    prompt, ids = tokenizer.encode(before).ids, tokenizer.encode(text).ids
    assert whole_text(tokenizer, prompt, ids) == added_text(tokenizer, prompt, ids)


@pytest.mark.parametrize("before", ["a" + "<s>" * 20, "a\ufffd", "你" + "<s>" * 20, " "])
def test_a_space_survives_whatever_comes_before_it(tokenizer, before):
    prompt, ids = tokenizer.encode(before).ids, tokenizer.encode(" a").ids
    assert whole_text(tokenizer, prompt, ids) == " a"
    assert whole_text(tokenizer, [], prompt + ids) == tokenizer.decode(prompt + ids)


def test_a_limit_inside_a_character_spoils_only_that_character(tokenizer):
    whole, emoji = tokenizer.encode("a你🙂").ids, tokenizer.encode("🙂").ids
    for cut in range(1, len(emoji)):
        sent, flushed = answer(tokenizer, [], whole + emoji[:cut])
        assert "".join(token.text for token in sent) == "a你🙂"
        assert flushed == tokenizer.decode(emoji[:cut])


@seeded(200)
@given(texts, stop_lists)
def test_the_answer_ends_before_the_first_stop_string_to_appear(tokenizer, text, stops):
    prompt, ids = tokenizer.encode("a").ids, tokenizer.encode(text).ids
    expected, count = text, len(ids)
    for length in range(len(ids), 0, -1):
        so_far = added_text(tokenizer, prompt, ids[:length])
        if starts := [so_far.index(stop) for stop in stops if stop in so_far]:
            expected, count = so_far[: min(starts)], length
    assert whole_text(tokenizer, prompt, ids, stops) == expected
    assert len(answer(tokenizer, prompt, ids, stops)[0]) == count


def test_a_near_miss_is_held_only_until_it_misses(tokenizer):
    ids = [token for letter in "btheb" for token in tokenizer.encode(letter).ids]
    sent, _ = answer(tokenizer, [], ids, ["the end"])
    assert [token.text for token in sent] == ["b", "", "", "", "theb"]


@seeded(200)
@given(texts, st.lists(texts | st.just("<s>") | st.integers(0, 264), max_size=6), stop_lists)
def test_resuming_at_every_token_changes_nothing(tokenizer, before, parts, stops):
    prompt = tokenizer.encode(before).ids
    ids = [id for part in parts for id in (tokenizer.encode(part).ids if isinstance(part, str) else [part])]
    assert answer(tokenizer, prompt, ids, stops, resuming=True) == answer(tokenizer, prompt, ids, stops)


@pytest.mark.parametrize("filler", ["half a character", "<s>"])
def test_a_run_that_never_completes_a_character_is_not_decoded_again_and_again(tokenizer, filler):
    lengths = []

    def decode(ids):
        lengths.append(len(ids))
        return tokenizer.decode(ids)

    half = tokenizer.encode("🙂").ids[:1]
    ids = half + (tokenizer.encode(filler).ids if filler == "<s>" else half) * 1000
    stream = TextStream(decode, tokenizer.encode("a").ids, ())
    assert "".join(map(stream.push, ids)) + stream.held_back == tokenizer.decode(ids)
    assert max(lengths) < 100
