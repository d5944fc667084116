import json

from hypothesis import given
from hypothesis import strategies as st

from peerd.daemon.gateway.reading import read_json
from tests.protocol.seeded import seeded


@seeded(300)
@given(st.lists(st.sampled_from(["\ud83d", "\ude42", "\\", "ud83d", "a", '"', "🙂"])).map("".join))
def test_half_an_emoji_becomes_a_replacement_character_and_all_else_stays(text):
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert read_json(json.dumps({"text": text}).encode()) == {"text": expected}
