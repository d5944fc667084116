"""Checked reads of `config.json`. Each raises `SetupError`, naming the key that the kernel declines."""

import json
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

from peerd.protocol.errors import SetupError

Config: TypeAlias = Mapping[str, Any]
# Keys of which the kernel implements only these values.
Fixed: TypeAlias = Mapping[str, tuple[Any, ...]]

# Of any dimension or position. The kernel refuses more, but a config is read without it.
LARGEST_SIZE = 1 << 24


def unsupported(key: str, value: Any) -> SetupError:
    shown = json.dumps(value, default=str)
    return SetupError(f"the native kernel does not support {key} = {shown} in config.json")


def size(config: Config, key: str, default: int | None = None, least: int = 1) -> int:
    value = _value(config, key, default)
    if type(value) is not int or not least <= value <= LARGEST_SIZE:
        raise unsupported(key, value)
    return value


def positive(config: Config, key: str, default: float | None = None) -> float:
    value = _value(config, key, default)
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise unsupported(key, value)
    return float(value)


def flag(config: Config, key: str, default: bool | None = None) -> bool:
    value = _value(config, key, default)
    if not isinstance(value, bool):
        raise unsupported(key, value)
    return value


def table(config: Config, key: str) -> Config:
    """A value that is a JSON object, or null for an empty one."""
    value = config.get(key) or {}
    if not isinstance(value, Mapping):
        raise unsupported(key, value)
    return value


def _value(config: Config, key: str, default: Any) -> Any:
    return default if config.get(key) is None else config[key]
