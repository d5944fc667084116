"""Schemas as zod and pydantic write them."""

import datetime
import enum
import json
import pathlib

import pydantic
import pytest

from peerd.protocol.errors import InvalidRequest
from tests.engine.chat.test_real_templates import admits, constrained, holding, text_of

MODELS = {
    "Qwen-Qwen2.5-7B-Instruct": '<tool_call>\n{"name": "f", "arguments": {"x": %s}}\n</tool_call>',
    "Qwen3-Coder": "<tool_call>\n<function=f>\n<parameter=x>\n%s\n</parameter>\n</function>\n</tool_call>",
}
ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)
PYDANTIC_DECIMAL = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}  # as of 2.12
OUTER = pydantic.create_model("Outer", inner=(pydantic.create_model("Inner", n=(int, ...)), ...))
UUID = "12345678-1234-4234-8234-123456789abc"


def record(names):
    return holding({"type": "object", "propertyNames": names, "additionalProperties": {"type": "integer"}})


def modelled(kind):
    return pydantic.create_model("Model", x=(kind, ...)).model_json_schema()


# A schema, a value of x that follows it, and values that do not.
CASES = {
    "any names": (record({"type": "string"}), {"a": 1}, [{"a": "1"}]),
    "listed names": (record({"type": "string", "enum": ["a", "b"]}), {"b": 1}, [{"c": 1}, {"a": "1"}]),
    "names by pattern": (record({"type": "string", "pattern": "^a+$"}), {"aa": 1}, [{"ab": 1}, {"a": "1"}]),
    "names by length": (record({"type": "string", "minLength": 2}), {"ab": 1}, [{"a": 1}]),
    "names by reference": (modelled(dict[enum.StrEnum("Key", "a b"), int]), {"a": 1}, [{"c": 1}]),
    "a property so named": (
        holding({"properties": {"propertyNames": {"const": 1}}}),
        {"propertyNames": 1},
        [{"propertyNames": 2}],
    ),
    "never": (holding({"anyOf": [{"not": {}}, {"type": "integer"}]}), 1, [True]),
    "email": (
        holding({"type": "string", "format": "email", "pattern": ZOD_EMAIL}),
        "a.b@c.de",
        ["a..b@c.de", "a@b"],
    ),
    "cuid": (holding({"type": "string", "format": "cuid", "pattern": "^c[a-z]{8,}$"}), "cabcdefgh", ["c"]),
    "decimal": (holding({"anyOf": [{"type": "number"}, PYDANTIC_DECIMAL]}), "1.5", ["+", "a"]),
    "models in models": (modelled(list[OUTER]), [{"inner": {"n": 1}}], [[{"inner": {"n": "1"}}]]),
    "itself": (holding({"type": "array", "items": {"$ref": "#/properties/x"}}), [[], [[]]], [[[1]]]),
    "uuid4": (modelled(pydantic.UUID4), UUID, [UUID.replace("-4", "-1")]),
    "date": (modelled(datetime.date), "2024-01-31", ["2024-13-01"]),
    "paths": (modelled(list[pathlib.Path]), ["a b"], [[1]]),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("case", CASES)
def test_what_zod_and_pydantic_write_is_enforced(case, name):
    schema, good, bad = CASES[case]
    follower = constrained(name, True, tools=[{"name": "f", "parameters": schema, "strict": True}])[1]
    admitted = [
        value for value in [good, *bad] if admits(text_of(name), follower, MODELS[name] % json.dumps(value))
    ]
    assert admitted == [good]


def test_an_answers_schema_may_have_property_names():
    follower = constrained("Qwen3-Coder", True, json_schema=CASES["listed names"][0])[1]
    assert [admits(text_of("Qwen3-Coder"), follower, json.dumps({"x": {key: 1}})) for key in "ac"] == [
        True,
        False,
    ]


@pytest.mark.parametrize("name", MODELS)
def test_a_keyword_that_cannot_be_enforced_is_ignored_only_without_strict(name):
    tool = {"name": "f", "parameters": modelled(set[int])}
    follower = constrained(name, True, tools=[tool], tool_choice="required")[1]
    assert [admits(text_of(name), follower, MODELS[name] % value) for value in ("[1, 1]", '["a"]')] == [
        True,
        False,
    ]
    with pytest.raises(InvalidRequest, match="uniqueItems"):
        constrained(name, True, tools=[tool | {"strict": True}])


def test_tags_cannot_promise_a_union_of_objects():
    tool = {"name": "f", "parameters": {"anyOf": [holding({"const": 1}), holding({"const": 2})]}}
    assert constrained("Qwen3-Coder", True, tools=[tool], tool_choice="required")
    with pytest.raises(InvalidRequest, match="one by one, so anyOf"):
        constrained("Qwen3-Coder", True, tools=[tool | {"strict": True}])


@pytest.mark.parametrize("name", ["Qwen3-Coder", "google-gemma-4-31B-it"])
@pytest.mark.parametrize(
    "part",
    [
        {"type": [[]]},
        {"type": 3},
        {"enum": 3},
        {"$ref": "#"},
        {"$ref": 3},
        {"anyOf": [{"$ref": "#/properties/x"}]},
        {"format": []},
        {"propertyNames": 3},
        {"type": "array", "items": 3},
        {"type": "object", "required": 3},
        3,
    ],
)
def test_a_strange_schema_is_followed_or_refused(name, part):
    for strict in (False, True):
        try:
            assert constrained(
                name,
                True,
                tools=[{"name": "f", "parameters": holding(part), "strict": strict}],
                tool_choice="required",
            )
        except InvalidRequest as refusal:
            assert strict or "template" in refusal.message
