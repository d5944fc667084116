"""`swarmctl chat`."""

import codecs
import contextlib
import io
import sys
from functools import partial

from peerd.cli.showing import Shown, answer, text_display
from peerd.cli.signals import Terminated, blocking_the_loop
from peerd.cli.terminal import Interrupted, complain, note, print_json
from peerd.client import Swarm, SwarmError, Token, TooLong
from peerd.protocol.requests.chat import Part
from peerd.protocol.requests.events import Error
from peerd.protocol.requests.options import OptionArguments
from peerd.protocol.text.replies import message_of

_KEYS = "Ctrl-C stops an answer, /new starts afresh, Ctrl-D leaves."


async def chat(swarm: Swarm, system: str | None, options: OptionArguments, *, as_json: bool) -> None:
    interactive = sys.stdin.isatty()
    opening = [{"role": "system", "content": system}] if system else []
    messages = list(opening)
    _choose_input_encoding(interactive)
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # gives `input` its editing keys and history

            readline.parse_and_bind("set enable-bracketed-paste on")  # so that pasted lines are one turn
        note(f"Chatting with {swarm.model}.")
        note(_KEYS)
    while (line := _read_line("> " if interactive and not as_json else "")) not in (None, "/exit", "/quit"):
        if line == "/new":
            messages = list(opening)
            if interactive:
                note("The conversation is forgotten.")
        elif line == "/help":
            note(_KEYS)
        elif line:
            question = {"role": "user", "content": line}
            try:
                said = await _reply(swarm, [*messages, question], options, as_json, interactive)
                messages += [question, {"role": "assistant", "content": said}]
            except SwarmError as error:
                if not interactive:
                    raise
                _explain(error, as_json)


def _choose_input_encoding(interactive: bool) -> None:
    """Bytes that are not text are let through, for the request's own checks to refuse that one turn."""
    if isinstance(sys.stdin, io.TextIOWrapper) and isinstance(sys.stdin.buffer, io.BufferedReader):
        with blocking_the_loop():
            start = b"" if interactive else sys.stdin.buffer.peek(2)
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            sys.stdin.reconfigure(encoding="utf-16", errors="replace")
        else:
            sys.stdin.reconfigure(errors="surrogateescape")


def _read_line(prompt: str) -> str | None:
    try:
        with blocking_the_loop():
            return input(prompt).removeprefix("\ufeff").strip()
    except EOFError:
        print(end="\n" if prompt else "")
        return None
    except KeyboardInterrupt as interrupt:
        print(end="\n" if prompt else "")
        if not prompt or isinstance(interrupt, Terminated):
            raise
        note("Ctrl-D leaves.")
        return ""


async def _reply(
    swarm: Swarm, messages: list[dict[str, str]], options: OptionArguments, as_json: bool, interactive: bool
) -> str:
    """The answer without its reasoning, which a model does not expect to be sent back."""
    request = partial(swarm.generate, messages=messages, **options)
    parts: list[Part] = []
    if as_json:
        print_json(await answer(request, print_json, resumable=interactive, on_part=parts.append))
        return message_of(parts).content
    with text_display() as display:

        def show_event(event: Shown) -> None:
            if not isinstance(event, Token):
                display(event)

        def show_part(part: Part) -> None:
            parts.append(part)
            display(part)

        await answer(request, show_event, resumable=interactive, on_part=show_part)
    return message_of(parts).content


def _explain(error: SwarmError, as_json: bool) -> None:
    if as_json:
        print_json(Error.of(error))
    elif isinstance(error, Interrupted):
        note("Stopped; that turn is forgotten.")
    else:
        complain("swarmctl", error.message + (" (/new starts afresh)" if isinstance(error, TooLong) else ""))
