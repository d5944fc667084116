"""Markdown parsed piece by piece, as the page asks for it."""

from hypothesis import given, settings
from hypothesis import strategies as st

from peerd.daemon.gateway.markdown import parse

FRAGMENTS = [
    *["\n", "\n\n", "\r\n", "\r", " ", "    ", "\t", "word", "ö😀", "\\", "\u2028", "\x0c", "\0"],
    *["- ", "* ", "1. ", "7) ", "> ", "# ", "---", "===", "```", "~~~", "`", "**", "_", "~~"],
    *["| a | b |", "|---|:-:|", "[x]", "(y)", "[x]: y", "![", "<b>", "<http://x>", "&amp;"],
]
TAGS = "blockquote br code em h1 h2 h3 h4 h5 h6 hr li ol p pre s strong table tbody td th thead tr ul"


def tags_in(trees):
    for tree in trees:
        if isinstance(tree, list):
            yield tree[0]
            yield from tags_in(tree[2:])


@settings(derandomize=True, max_examples=600, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=60))
def test_pieces_give_the_blocks_of_the_whole_and_only_harmless_tags(pieces):
    settled, last = [], parse("")
    for piece in pieces:
        last = parse(last.rest + piece)
        settled += last.settled
    whole = parse("".join(pieces))
    assert settled + last.unsettled == whole.settled + whole.unsettled
    assert set(tags_in(whole.settled + whole.unsettled)) <= set(TAGS.split())


def test_what_is_sent_again_stays_short():
    assert parse("one\n\n" * 1000 + "two\n\nthr").rest == "two\n\nthr"


def test_deep_nesting_is_flattened_and_loses_no_text():
    (tree,) = parse("*" * 2000 + "deep" + "*" * 2000).unsettled
    assert len(list(tags_in([tree]))) <= 33 and "deep" in str(tree)


def test_ragged_tables_cannot_multiply_the_work():
    ragged = "|a" * 200 + "|\n" + "|-" * 200 + "|\n" + "x\n" * 200 + "\n"
    parsed = parse(ragged * 50)
    assert [block[0] for block in parsed.settled + parsed.unsettled] == ["table"] + ["p"] * 49
