import functools

import pytest

from peerd.protocol.errors import InvalidRequest, TooLong
from peerd.protocol.requests.chat import NamedTool, Tool
from peerd.protocol.requests.options import check_messages, check_options


def test_tools_may_be_flat_or_nested_as_openai_has_them():
    nested = {"type": "function", "function": {"name": "a", "strict": None}}
    tools = [nested, {"type": "function", "name": "b", "strict": True}, Tool("c")]
    options = check_options({"tools": tools, "tool_choice": {"type": "function", "function": {"name": "a"}}})
    assert options.tools == (Tool("a"), Tool("b", strict=True), Tool("c"))
    assert options.tool_choice == NamedTool("a")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"json_schema": "{}"}, "malformed"),
        ({"json_schema": functools.reduce(lambda inner, _: {"items": inner}, range(5000), {})}, "nested"),
        ({"json_schema": {"enum": [[[0] * 1000] * 1000] * 1000}}, "over the limit"),
        ({"json_schema": {"enum": [0] * 20_001}}, "20,000 values"),
        ({"json_schema": {"const": "\ud800"}}, "Unicode"),
        ({"json_schema": {"maximum": 10**400}}, "not finite"),
        ({"chat_template_kwargs": {"a": {1: 2}}}, "key"),
        ({"chat_template_kwargs": {"a": b"x"}}, "not JSON"),
        ({"tools": [{"type": "web_search"}]}, "malformed"),
        ({"tools": [{"name": "a b"}]}, "letters"),
        ({"tools": [{"name": "a"}] * 2}, "two named"),
        ({"tools": [{"name": "a"}] * 513}, "limit"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tool_choice": {"name": "b"}, "tools": [{"name": "a"}]}, "not among"),
    ],
)
def test_a_bad_structure_is_refused_by_name(options, reason):
    with pytest.raises(InvalidRequest, match=f"^{next(iter(options))}.*{reason}"):
        check_options(options)


def test_every_text_of_a_message_is_checked():
    def calling(arguments):
        return [{"role": "assistant", "tool_calls": [{"id": "1", "name": "f", "arguments": arguments}]}]

    with pytest.raises(InvalidRequest, match="Unicode"):
        check_messages(calling("\ud800"))
    with pytest.raises(TooLong):
        check_messages(calling("x" * 2**22))
    with pytest.raises(InvalidRequest, match="only text"):
        check_messages([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}])
