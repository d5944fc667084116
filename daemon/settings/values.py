"""Parsers for settings. Each takes text, or the value that TOML or Python gives, and raises `ValueError`."""

import ipaddress
import os
import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal, NamedTuple

import humanfriendly

from peerd.protocol import limits
from peerd.protocol.errors import InvalidRequest
from peerd.protocol.membership.contact import Address
from peerd.protocol.membership.invite import Invite, parse_invites
from peerd.protocol.membership.records import PEER_NAME
from peerd.protocol.model import ADAPTER_NAME, ADAPTER_NAME_RULE, REVISION, Blocks


class Listen(NamedTuple):
    host: str
    port: int | None


def text(value: Any) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError("it must be text, and not empty")
    return value.strip()


def at_revision(model: str, revision: str | None = None) -> str:
    """`--revision` is another way to write NAME@REVISION, which serves for drafts and adapters too."""
    pinned = re.fullmatch(r"(?:hf\.co/)?\w[\w.-]*(?:/[\w.-]+)?(?::[^@]*)?@(.*)", model)
    given = [pinned[1]] if pinned and not os.path.exists(model) else []
    given += [] if revision is None else [revision]
    if len(given) > 1:
        raise ValueError(f"{model} and --revision {revision} give two revisions; keep one")
    if given and not re.fullmatch(REVISION, given[0]):
        raise ValueError(f"{given[0]!r} is not a revision for {model}; give one branch, tag or commit")
    return model if revision is None else f"{model}@{revision}"


def peer_name(value: Any) -> str:
    if not re.match(PEER_NAME, name := text(value)):
        raise ValueError("give up to 32 letters, digits and _.-, starting with a letter or digit")
    return name


def path(value: Any) -> Path:
    return Path(os.path.expanduser(text(value)))


def flag(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("it must be true or false")
    return word in ("true", "yes", "on", "1")


def count(most: int) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        if not re.fullmatch(r"[0-9]{1,18}", str(value).strip()) or not 1 <= int(value) <= most:
            raise ValueError(f"it must be a whole number from 1 to {most}")
        return int(value)

    return parse


def choice(*words: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if (word := str(value).strip().lower()) not in words:
            raise ValueError(f"it must be one of {', '.join(words)}")
        return word

    return parse


def devices(value: Any) -> tuple[str, ...]:
    words = value if isinstance(value, list | tuple) else text(value).split(",")
    names = tuple(text(word).lower() for word in words)
    # llama.cpp has further back ends, such as sycl:0.
    shape = r"auto|cpu|mps|cuda|vulkan|(?!(auto|cpu|mps):)[a-z]{1,16}:[0-9]{1,3}"
    if not names or not all(re.fullmatch(shape, name) for name in names):
        raise ValueError("it must be auto, cpu, mps, cuda[:N] or vulkan[:N], or several with commas between")
    return names


def size(value: Any) -> int:
    # humanfriendly alone goes by a unit's first letter, so it would read "3 goats" as gigabytes.
    shape = re.fullmatch(
        r"([0-9]{1,18}(?:\.[0-9]{1,18})?)\s*((?:[kmgt]i?)?)(?:b|bytes?)?", str(value).strip().lower()
    )
    amount = int(Decimal(shape[1]) * humanfriendly.parse_size(f"1{shape[2]}b")) if shape else 0
    if not 0 < amount < 2**63:
        raise ValueError("it must be a size above 0, like 300MB, 1.5GiB or 314572800")
    return amount


def blocks(value: Any) -> Blocks | Literal["auto"] | None:
    word = str(value).strip().lower()
    if word == "auto":
        return "auto"
    if word == "none":
        return None
    shape = re.fullmatch(r"([0-9]{1,9})\s*:\s*([0-9]{1,9})", word)
    if shape is None:
        raise ValueError("it must be START:END (like 0:15), auto or none")
    if int(shape[1]) >= int(shape[2]):
        raise ValueError("it holds no block: END must be above START, and is not included")
    return Blocks(int(shape[1]), int(shape[2]))


def listen(value: Any) -> Listen:
    word = text(value)
    try:
        return Listen(str(ipaddress.ip_address(word)), None)
    except ValueError:
        shape = re.fullmatch(
            r"(?:\[([\w:.%]{2,64})\]|(?![0-9]+(?::|$))([\w.-]{1,253}))(?::([0-9]{1,5}))?", word, re.A
        )
    if shape is None or int(shape[3] or 0) > 65535:
        raise ValueError("it must be a host and perhaps a port up to 65535, like 0.0.0.0:7433 or [::1]:7433")
    return Listen(shape[1] or shape[2], int(shape[3]) if shape[3] else None)


def announce(value: Any) -> Address:
    host, port = listen(value)
    if not port or host in ("0.0.0.0", "::"):
        raise ValueError("it must be a host and a port that others can dial, like 192.0.2.7:7433")
    return Address(host, port)


def http(value: Any) -> Address:
    with suppress(ValueError):  # whose example is a peer's address
        host, port = listen(value)
        if port is not None:
            return Address(host, port)
    raise ValueError("it must be a host and a port, like 127.0.0.1:8000")


def api_key(value: Any) -> str:
    if not re.fullmatch(r"[!-~]{1,1024}", key := text(value)):
        raise ValueError("it must be up to 1,024 ASCII characters, without spaces")
    return key


def names(value: Any) -> tuple[str, ...]:
    given = value if isinstance(value, list | tuple) else [value]
    found = tuple(name.strip() for words in given for name in text(words).split(","))
    if not all(name and name.isprintable() for name in found):
        raise ValueError("it must be a model's name, like gpt-4o")
    return found


def sites(value: Any) -> tuple[str, ...]:
    given = value if isinstance(value, list | tuple) else [value]
    names = tuple(name.strip().lower().rstrip("/") for words in given for name in text(words).split(","))
    host = r"([\w.-]+|\[[0-9a-f:]+\])"
    if not all(re.fullmatch(rf"{host}|[a-z][a-z0-9+.-]*://{host}(:[0-9]+)?", name, re.A) for name in names):
        raise ValueError(
            "it must be an origin like http://localhost:3000, or a host without a port, like llm.example.org"
        )
    return names


def adapters(value: Any) -> tuple[tuple[str, str], ...]:
    """NAME=MODEL: several in a list or with commas between them, or a table."""
    if isinstance(value, dict):
        value = [f"{name}={text(model)}" for name, model in value.items()]
    words = value if isinstance(value, list | tuple) else re.split(r",(?=[^,=]*=)", text(value))
    pairs = [
        (name.strip(), model.strip()) for word in words for name, _, model in [text(word).partition("=")]
    ]
    if not all(re.match(ADAPTER_NAME, name) and model for name, model in pairs):
        raise ValueError(f"it must be NAME=MODEL: {ADAPTER_NAME_RULE}, and a folder or a Hugging Face name")
    if len(dict(pairs)) < len(pairs):
        raise ValueError("each adapter needs a name of its own")
    if len(pairs) > limits.ADAPTERS:
        raise ValueError(f"a peer serves at most {limits.ADAPTERS} adapters")
    return tuple(pairs)


def split_invites(words: str) -> list[str]:
    """A space alone does not part two invites, because a pasted one may have been wrapped."""
    parts = re.split(r",|\s(?=peerd[0-9]+_)", words)
    return [part for part in parts if part.strip(" \t\r\n'\"") not in ("", "ready")]


def invites(value: Any) -> tuple[Invite, ...]:
    if isinstance(value, str):
        value = split_invites(value)
    if not isinstance(value, list | tuple):
        raise ValueError("it must be an invite or a list of invites")
    try:
        return tuple(parse_invites(value)) if value else ()
    except InvalidRequest as error:
        raise ValueError(error.message) from None
