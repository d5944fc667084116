"""Renders a model's chat template as transformers does, in Jinja's sandbox."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from peerd.protocol import limits
from peerd.protocol.errors import InvalidRequest

# Llama 3's template takes `custom_tools` in place of `tools`.
_RESERVED = ("custom_tools", "raise_exception", "strftime_now")


class GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in the output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Kimi K2's templates in GGUF files keep a queue in a list, as llama.cpp lets them."""
        return (type(obj) is list and attr in ("append", "pop")) or super().is_safe_attribute(
            obj, attr, value
        )


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, Any]) -> None:
        self.source = source
        self._special_tokens = special_tokens
        self._compiled: jinja2.Template | None = None

    def render(self, messages: Sequence[Any], tools: Sequence[Any] | None, extras: Mapping[str, Any]) -> str:
        tokens = deepcopy(dict(self._special_tokens))  # a template may change a list
        given = {**tokens, "messages": messages, "tools": tools, "add_generation_prompt": True}
        for name in extras:
            if name in given or name in _RESERVED or name.endswith("_token"):
                raise InvalidRequest(f"chat_template_kwargs cannot set {name[:64]!r}; leave it out")
        try:
            # Compiled on first use, so that a broken template does not stop plain completions.
            self._compiled = self._compiled or _environment().from_string(self.source)
            return "".join(_within_time(self._compiled.generate({"documents": None, **extras, **given})))
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InvalidRequest(f"messages: the model's chat template refused them: {error}") from error


def _within_time(pieces: Iterator[str]) -> Iterator[str]:
    """Some templates go through all the messages again for each one."""
    deadline = time.thread_time() + limits.RENDER_SECONDS
    for piece in pieces:
        if time.thread_time() > deadline:
            _refuse("they take too long to render; send fewer")
        yield piece


def _environment() -> jinja2.Environment:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, loopcontrols])
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML. llama.cpp's also takes what `map` gives."""
    value = list(value) if isinstance(value, Iterator) else value
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
