"""Checks a request on its arrival at the entry, and turns its prompt into tokens."""

from functools import partial

import msgspec
import trio

from peerd.actors.session.entry import Entry
from peerd.actors.world import Offload
from peerd.protocol.errors import InvalidRequest, TooLong
from peerd.protocol.model import ModelInfo
from peerd.protocol.requests.chat import Prepared, ReplyForm
from peerd.protocol.requests.options import (
    Options,
    check_messages,
    check_options,
    check_prompt,
    check_vocabulary,
)
from peerd.protocol.wire.messages import Generate

# A request within these takes a few milliseconds, so it never waits behind large ones.
_PIECE_CHARACTERS = 2**15
_FEW_MESSAGES = 64
# Prose and code have fewer, so a prompt that fits is seldom counted first.
_BYTES_PER_TOKEN = 6
# Far more than cutting a text in two adds to its tokens.
_TOKENS_PER_CUT = 64
# Checking these takes too long for the loop.
_STRUCTURES = ("json_schema", "tools", "tool_choice", "chat_template_kwargs")


def check_request(request: Generate, model: ModelInfo) -> None:
    """The quick checks. `prepare` makes the others on a thread."""
    vocabulary = model.vocabulary
    check_options(msgspec.structs.asdict(request.options) | dict.fromkeys(_STRUCTURES))
    ids = len(request.history) + (len(request.prompt) if isinstance(request.prompt, list) else 0)
    if ids > 2 * model.context:  # refused before the ids are read; a near miss gets its exact numbers later
        raise TooLong(f"a prompt of {ids} tokens is over the model's context of {model.context} tokens")
    check_vocabulary("history", request.history, vocabulary)
    check_vocabulary("logit_bias", list(request.options.logit_bias or ()), vocabulary)
    check_vocabulary("stop_token_ids", request.options.stop_token_ids, vocabulary)
    if max(request.unsettled, request.answered, request.unscored) > len(request.history):
        raise InvalidRequest("unsettled, answered or unscored counts more tokens than the history has")
    if request.cut and request.cut.block >= model.blocks:
        raise InvalidRequest(
            f"block {request.cut.block} cannot be cut; the model has blocks 0:{model.blocks}"
        )
    if request.prompt is not None and request.messages is not None:
        raise InvalidRequest("give either a prompt or messages, not both")
    if request.options.suffix and (request.messages is not None or isinstance(request.prompt, list)):
        raise InvalidRequest("suffix needs a prompt of text, not messages or token ids")
    only_opens = request.options.max_new_tokens == 0 and request.max_length is not None
    if request.prompt is not None:
        check_prompt(request.prompt, request.options.suffix)
    elif request.messages is None and not request.history and not only_opens:
        raise InvalidRequest("prompt is missing; give some text, token ids or messages")
    if isinstance(request.prompt, list):
        check_vocabulary("prompt", request.prompt, vocabulary)


async def prepare(request: Generate, entry: Entry) -> Prepared:
    options, text = request.options, entry.settings.text
    structured = options.json_schema or options.tools or options.forces_call or options.chat_template_kwargs
    offload = _offload(entry, large=bool(structured) or len(request.messages or ()) > _FEW_MESSAGES)
    if structured:
        await offload(partial(check_options, msgspec.structs.asdict(options)))
    if request.messages is None:
        ids = [] if request.prompt is None else request.prompt
        if isinstance(ids, str):
            ids = await _tokenize(ids, entry, first=not request.history, suffix=options.suffix or "")
        return Prepared(ids, await _grammar_without_chat(request, entry))
    chat, form = await offload(lambda: text.render_chat(check_messages(request.messages), options))
    ids = await _tokenize(chat, entry, first=False)  # the template writes its own start token
    grammar = await _write_grammar(options, form, entry) if options.needs_grammar else None
    return Prepared(ids, grammar, msgspec.structs.replace(form, nonce=f"{request.session}/{len(ids)}"))


def _offload(entry: Entry, *, large: bool) -> Offload:
    return (large and entry.settings.offload_large) or entry.settings.offload


def _for_schemas(entry: Entry, *schemas: object) -> Offload:
    compilers = entry.settings.compilers
    return compilers(len(msgspec.json.encode(schemas))) if compilers else entry.settings.offload


async def _tokenize(prompt: str, entry: Entry, *, first: bool, suffix: str = "") -> list[int]:
    if large := len(prompt) + len(suffix) > _PIECE_CHARACTERS:
        await _refuse_if_far_too_long(prompt + suffix, entry)
    text = entry.settings.text
    encode = partial(text.encode_gap, prompt, suffix) if suffix else partial(text.encode, prompt)
    ids = await _offload(entry, large=large)(partial(encode, first=first))
    if not ids:
        raise InvalidRequest("prompt is empty once tokenized; give some text")
    check_vocabulary("prompt", ids, entry.world.model.vocabulary)
    return ids


async def _refuse_if_far_too_long(prompt: str, entry: Entry) -> None:
    """Counts piece by piece, since tokenizing takes over a hundred times a text's size in memory.

    A near miss gets its exact numbers later.
    """
    context, offload = entry.world.model.context, _offload(entry, large=True)
    limit, tokens = min(context, entry.settings.max_length), 0
    if len(prompt.encode(errors="replace")) <= _BYTES_PER_TOKEN * limit:
        return
    for start in range(0, len(prompt), _PIECE_CHARACTERS):
        piece = prompt[start : start + _PIECE_CHARACTERS]
        tokens += (
            len(await offload(partial(entry.settings.text.encode, piece, first=False))) - _TOKENS_PER_CUT
        )
        if tokens > limit:
            bound = "the model's context" if limit == context else "the entry peer's --max-length"
            raise TooLong(
                f"a prompt of {len(prompt)} characters is over {bound} of {limit} tokens; shorten it"
            )


async def _write_grammar(options: Options, form: ReplyForm, entry: Entry) -> str:
    write = partial(entry.settings.text.grammar, options, form, trio.from_thread.check_cancelled)
    return await _for_schemas(entry, options.json_schema, options.offered_tools)(write)


async def _grammar_without_chat(request: Generate, entry: Entry) -> str | None:
    """A call with no prompt goes on with an answer, which may be a chat's and bring its grammar."""
    options, grammar = request.options, request.grammar
    goes_on = request.prompt is None
    unenforced = options.offered_tools and options.needs_grammar and grammar is None
    if unenforced or (not goes_on and (options.offered_tools or options.chat_template_kwargs)):
        raise InvalidRequest("tools and chat_template_kwargs go through the chat template; give messages")
    if grammar is None and options.json_schema is not None:
        grammar = await _write_grammar(options, ReplyForm(), entry)
    if grammar is not None and (goes_on or request.grammar):
        answer = request.history[len(request.history) - request.answered :] if goes_on else []
        check = partial(entry.settings.text.check_answer, grammar, answer, trio.from_thread.check_cancelled)
        await _for_schemas(entry, grammar)(check)
    return grammar
