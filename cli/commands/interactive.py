"""`swarmctl chat`."""

import codecs
import contextlib
import io
import re
import sys
import time
from functools import partial

from humanfriendly.text import pluralize

from peerd.cli.showing import Shown, answer, text_display
from peerd.cli.signals import Terminated, blocking_the_loop
from peerd.cli.terminal import Interrupted, complain, note, print_json
from peerd.client import Swarm, SwarmError, Token, TooLong
from peerd.protocol.requests.chat import Part
from peerd.protocol.requests.events import Error
from peerd.protocol.requests.options import OptionArguments
from peerd.protocol.requests.reports import CallReport, Stopwatch
from peerd.protocol.text.replies import message_of

_HELP = """/clear  Forget the conversation; so does /new
/bye    Leave; so does Ctrl-D
/help   Show this
Ctrl-C stops an answer."""
_LEAVING = (None, "/bye", "/exit", "/quit")


async def chat(swarm: Swarm, system: str | None, options: OptionArguments, *, as_json: bool) -> None:
    interactive = sys.stdin.isatty()
    opening = [{"role": "system", "content": system}] if system else []
    messages = list(opening)
    _choose_input_encoding(interactive)
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # gives `input` its editing keys and history

            readline.parse_and_bind("set enable-bracketed-paste on")  # so that pasted lines are one turn
        note(f"Chatting with {swarm.model}. /help lists the commands, and /bye leaves.")
    while (line := _read_line("> " if interactive and not as_json else "")) not in _LEAVING:
        if line in ("/clear", "/new"):
            messages = list(opening)
            if interactive:
                note("The conversation is forgotten.")
        elif line in ("/help", "/?"):
            note(_HELP)
        elif interactive and re.fullmatch(r"/[a-z]+", line or ""):
            note(f"{line} is not a command; /help lists them.")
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
        note("/bye or Ctrl-D leaves.")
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
    watch = Stopwatch(time.monotonic())
    with text_display() as display:

        def show_event(event: Shown) -> None:
            if isinstance(event, Token):
                watch.note_token(time.monotonic())
            else:
                display(event)

        def show_part(part: Part) -> None:
            parts.append(part)
            display(part)

        await answer(request, show_event, resumable=interactive, on_part=show_part)
    note(_speed(watch.report("done", 0, 0)))
    return message_of(parts).content


def _speed(report: CallReport) -> str:
    figures = [pluralize(report.completion_tokens, "token")]
    if report.seconds_per_token:
        figures.append(f"{1 / report.seconds_per_token:.1f} tok/s")
    if report.first_token_seconds is not None:
        figures.append(f"first after {report.first_token_seconds:.2f} s")
    return ", ".join(figures)


def _explain(error: SwarmError, as_json: bool) -> None:
    if as_json:
        print_json(Error.of(error))
    elif isinstance(error, Interrupted):
        note("Stopped; that turn is forgotten.")
    else:
        complain(
            "swarmctl", error.message + (" (/clear starts afresh)" if isinstance(error, TooLong) else "")
        )
