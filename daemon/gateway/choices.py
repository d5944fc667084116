"""The sessions behind one HTTP request, one for each choice of its reply."""

import secrets
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import trio

from peerd.actors.session.catalogue import Catalogue
from peerd.actors.world import World
from peerd.daemon.gateway.error_bodies import ApiError, invalid
from peerd.protocol import limits
from peerd.protocol.errors import DECODE_ERRORS
from peerd.protocol.requests.chat import CallStarted, ChatMessage, Content, Part, Reasoning, ReplyForm
from peerd.protocol.requests.events import Done, Token
from peerd.protocol.requests.options import Options, check_messages, check_options, check_prompt
from peerd.protocol.text.replies import ReplyParser
from peerd.protocol.wire.links import Link, Mailbox
from peerd.protocol.wire.messages import SESSION_SERVICE, Accepted, Generate

_STOPPING = "this peer is stopping; try again later, or at another peer"
# The tokens and the grammar of an accepted call stand for these options.
_UNSHAPED: dict[str, Any] = {
    "json_schema": None,
    "tools": (),
    "tool_choice": "auto",
    "chat_template_kwargs": None,
    "suffix": None,
}


def plan_calls(
    options: dict[str, Any],
    choices: int,
    prompts: Sequence[str | list[int]] = (),
    messages: list[ChatMessage] | None = None,
) -> list[Generate]:
    """A prompt's first choice has the request's seed, and each further one the next."""
    if (total := choices * (len(prompts) or 1)) > limits.HTTP_CHOICES:
        raise invalid("prompt", f"the request asks for {total} answers; the limit is {limits.HTTP_CHOICES}")
    model = options.get("model")
    checked = check_options({name: value for name, value in options.items() if name != "model"})
    seed = secrets.randbits(63) if checked.seed is None else checked.seed
    seeded = [msgspec.structs.replace(checked, seed=(seed + index) % 2**64) for index in range(choices)]
    if messages is not None:
        messages = check_messages(messages)
        return [Generate(secrets.token_hex(6), each, messages=messages, model=model) for each in seeded]
    return [
        Generate(secrets.token_hex(6), each, prompt, model=model)
        for prompt in map(check_prompt, prompts)
        for each in seeded
    ]


def ceiling(limit: int | None) -> dict[str, Any]:
    return {"token_ceiling": limit and min(limit, limits.PROMPT_TOKENS)}


@dataclass
class Choice:
    index: int
    unscored: frozenset[int]  # end tokens are no part of the text, so they get no log-probability
    parser: ReplyParser = field(default_factory=lambda: ReplyParser(ReplyForm()))
    parts: list[Part] = field(default_factory=list)
    scored: list[Token] = field(default_factory=list)  # kept only for a whole reply
    prompt: list[int] = field(default_factory=list)  # once it is accepted
    ids: list[int] = field(default_factory=list)  # of the answer
    reasoning_tokens: int = 0
    done: Done | None = None

    def add(self, token: Token, *, streamed: bool) -> tuple[list[Part], list[Token]]:
        """What the token adds to `parts` and to `scored`."""
        parts = self.parser.push(token)
        scored = [token] if token.logprob and token.id not in self.unscored else []
        self.parts += parts
        if not streamed:
            self.scored += scored
        self.ids.append(token.id)
        if parts and isinstance(parts[0], Reasoning):
            self.reasoning_tokens = len(self.ids)
        return parts, scored

    def echo(self, tokens: list[Token], *, streamed: bool) -> tuple[list[Part], list[Token]]:
        """Like `add`, for scored tokens of the prompt."""
        parts: list[Part] = [Content("".join(token.text for token in tokens))]
        self.parts += parts
        if not streamed:
            self.scored += tokens
        return parts, tokens

    @property
    def finish_reason(self) -> str:
        assert self.done is not None
        called = any(isinstance(part, CallStarted) for part in self.parts)
        return "tool_calls" if called and self.done.finish_reason == "stop" else self.done.finish_reason


def arguments_of(text: str) -> dict[str, Any]:
    """For dialects that give a call's arguments as an object. Bad ones are kept, for the caller to refuse."""
    try:
        return msgspec.json.decode(text or "{}", type=dict[str, Any])
    except DECODE_ERRORS:
        return {"malformed_arguments": text}


class Usage(NamedTuple):
    prompt: int
    cached: int
    completion: int
    reasoning: int


def count_usage(choices: Sequence[Choice], per_prompt: int = 1) -> Usage:
    """A prompt counts once, however many choices it has."""
    endings = [choice.done for choice in choices if choice.done]
    prompts = [endings[start : start + per_prompt] for start in range(0, len(endings), per_prompt)]
    return Usage(
        sum(group[0].prompt_tokens for group in prompts),
        sum(min(done.cached_tokens for done in group) for group in prompts),
        sum(done.completion_tokens for done in endings),
        sum(choice.reasoning_tokens for choice in choices),
    )


@dataclass(eq=False)
class Choices:
    mailbox: Mailbox
    choices: dict[Link, Choice] = field(default_factory=dict)
    unaccepted: deque[tuple[Link, Generate]] = field(default_factory=deque)  # only the first has been sent
    over: trio.Event = field(default_factory=trio.Event)
    _prepared: tuple[Generate, Accepted] | None = None  # the latest call that the entry had to prepare

    def send_next(self) -> None:
        """One at a time, so that a prompt is prepared once, and other requests get their turns between."""
        link, call = self.unaccepted[0]
        if earlier := self._shared_by(call):
            options = msgspec.structs.replace(call.options, **_UNSHAPED)
            call = Generate(call.session, options, earlier.prompt, grammar=earlier.grammar, model=call.model)
        link.send(call)

    def accept(self, accepted: Accepted) -> None:
        link, call = self.unaccepted.popleft()
        if earlier := self._shared_by(call):
            form = msgspec.structs.replace(earlier.form, nonce=call.session)
        else:
            self._prepared, form = (call, accepted), accepted.form
        self.choices[link].parser, self.choices[link].prompt = ReplyParser(form), accepted.prompt
        if self.unaccepted:
            self.send_next()

    def _shared_by(self, call: Generate) -> Accepted | None:
        if self._prepared is None:
            return None
        earlier, accepted = self._prepared
        return accepted if earlier.prompt is call.prompt and earlier.messages is call.messages else None


def _unscored(options: Options, end_tokens: frozenset[int]) -> frozenset[int]:
    """Those who score a prompt find its end by counting back over the new tokens, so none is left out."""
    if options.prompt_logprobs is not None:
        return frozenset()
    return frozenset(options.stop_token_ids).union(() if options.ignore_eos else end_tokens)


class Generations:
    """Those that are running."""

    def __init__(self, world: World, catalogue: Catalogue, draining: trio.Event) -> None:
        self._world = world
        self._catalogue = catalogue
        self._draining = draining
        self._stopped = False
        self._running: set[Choices] = set()

    @contextmanager
    def start(self, calls: Sequence[Generate]) -> Iterator[Choices]:
        """Leaving the block cancels the sessions that have not ended."""
        if self._stopped or self._draining.is_set():
            raise ApiError(503, "unreachable", _STOPPING)
        world, generation = self._world, Choices(Mailbox())
        model = self._catalogue.models[calls[0].model or self._catalogue.default].world.model
        self._running.add(generation)
        try:
            for index, call in enumerate(calls):
                link = world.network.open(world.contact, SESSION_SERVICE, generation.mailbox)
                generation.choices[link] = Choice(index, _unscored(call.options, model.end_tokens))
                generation.unaccepted.append((link, call))
            generation.send_next()
            yield generation
        finally:
            for link in generation.choices:
                link.close()
            self._running.remove(generation)
            generation.over.set()

    async def finish(self, deadline: float) -> bool:
        """False if some were still running at the deadline."""
        with trio.move_on_at(deadline):
            for generation in list(self._running):
                await generation.over.wait()
        return not self._running

    async def stop(self) -> None:
        """Ends each with an error, and gives that a moment to reach its client."""
        self._stopped = True
        for generation in self._running:
            for link in generation.choices:
                link.fail(_STOPPING)
        with trio.CancelScope(shield=True):
            await self.finish(trio.current_time() + limits.FLUSH_SECONDS)
