"""The release's Python names, commands and flags are all still there. Additions pass."""

import itertools

import pytest

from tests.compatibility.installations import CURRENT
from tests.compatibility.names import public_names
from tests.compatibility.recording import flags_in, help_of, recorded


def positional(parameters):
    return [word.partition("=")[0] for word in itertools.takewhile(lambda word: word[0] != "*", parameters)]


def accepts(new, old):
    """Whether every call that fits the parameters `old` means the same with `new`."""
    named = {word.partition("=")[0] for word in new}
    return (
        positional(new)[: len(positional(old))] == positional(old)
        and all(word in (new if "=" in word else named) for word in old if word[0] != "*")
        and stars(old) <= stars(new)
        and all(word in old for word in new if "=" not in word and word[0] != "*")
    )


def stars(parameters):
    return {word.count("*") for word in parameters if word[0] == "*" and word != "*"}


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        ("a b=1 * c=2 **options", True),
        ("a=0 b=1 d=3 c=2 **renamed", True),
        ("b=1 a=0 * c=2 **options", False),
        ("a * b=1 c=2 **options", False),
        ("a b=5 * c=2 **options", False),
        ("a b * c=2 **options", False),
        ("a b=1 * c=2 d **options", False),
        ("a b=1 **options", False),
        ("a b=1 * c=2", False),
    ],
)
def test_a_signature_may_only_grow(new, fits):
    assert accepts(new.split(), ["a", "b=1", "*", "c=2", "**options"]) == fits


def test_the_public_names_keep_their_parameters_members_and_fields():
    current, broken = public_names(), []
    for name, old in recorded("names.json").items():
        new = current.get(name, "missing")
        if not (accepts(new, old) if isinstance(new, list) and isinstance(old, list) else new == old):
            broken.append(f"{name} was {old}, and is {new}")
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(("command", "flags"), recorded("flags.json").items(), ids=recorded("flags.json"))
def test_a_command_keeps_its_flags(command, flags):
    assert set(flags) <= set(flags_in(help_of(CURRENT, command)))
