"""Checks a request on its arrival at the entry, and turns its prompt into tokens."""

from functools import partial

import msgspec

from peerd.actors.session.entry import Entry
from peerd.actors.world import Offload
from peerd.protocol.errors import InvalidRequest, TooLong
from peerd.protocol.model import ModelInfo
from peerd.protocol.requests.chat import Prepared
from peerd.protocol.requests.options import check_messages, check_options, check_prompt, check_vocabulary
from peerd.protocol.wire.messages import Generate

# No tokenizer gives a token for every this many characters, so a longer text is refused unread.
_CHARACTERS_PER_TOKEN = 128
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
    if max(request.unsettled, request.answered) > len(request.history):
        raise InvalidRequest("unsettled or answered counts more tokens than the history has")
    if request.cut and request.cut.block >= model.blocks:
        raise InvalidRequest(
            f"block {request.cut.block} cannot be cut; the model has blocks 0:{model.blocks}"
        )
    if request.prompt is not None and request.messages is not None:
        raise InvalidRequest("give either a prompt or messages, not both")
    only_opens = request.options.max_new_tokens == 0 and request.max_length is not None
    if request.prompt is not None:
        check_prompt(request.prompt)
    elif request.messages is None and not request.history and not only_opens:
        raise InvalidRequest("prompt is missing; give some text, token ids or messages")
    if isinstance(request.prompt, list):
        check_vocabulary("prompt", request.prompt, vocabulary)


async def prepare(request: Generate, entry: Entry) -> Prepared:
    options, text = request.options, entry.settings.text
    if options.json_schema or options.tools or options.forces_call or options.chat_template_kwargs:
        await _for_schemas(entry)(partial(check_options, msgspec.structs.asdict(options)))
    if request.messages is None:
        ids = await _tokenize(request, entry)
        return Prepared(ids, await _grammar_without_chat(request, entry))
    _check_characters(sum(len(message.content) for message in request.messages), entry)
    offload = _for_schemas(entry) if options.needs_grammar else entry.settings.offload
    prepared = await offload(lambda: text.encode_chat(check_messages(request.messages), options))
    _check_ids(prepared.ids, entry)
    form = msgspec.structs.replace(prepared.form, nonce=f"{request.session}/{len(prepared.ids)}")
    return msgspec.structs.replace(prepared, form=form)


def _for_schemas(entry: Entry) -> Offload:
    return entry.settings.offload_schemas or entry.settings.offload


async def _tokenize(request: Generate, entry: Entry) -> list[int]:
    if not isinstance(request.prompt, str):
        return request.prompt or []
    _check_characters(len(request.prompt), entry)
    encode = partial(entry.settings.text.encode, request.prompt, first=not request.history)
    ids = await entry.settings.offload(encode)
    _check_ids(ids, entry)
    return ids


async def _grammar_without_chat(request: Generate, entry: Entry) -> str | None:
    """A call with no prompt goes on with an answer, which may be a chat's and bring its grammar."""
    options, grammar = request.options, request.grammar
    text, offload = entry.settings.text, _for_schemas(entry)
    goes_on = request.prompt is None
    unenforced = options.offered_tools and options.needs_grammar and grammar is None
    if unenforced or (not goes_on and (options.offered_tools or options.chat_template_kwargs)):
        raise InvalidRequest("tools and chat_template_kwargs go through the chat template; give messages")
    if grammar is None and options.json_schema is not None:
        grammar = await offload(partial(text.plain_grammar, options))
    if grammar is not None and (goes_on or request.grammar):
        answer = request.history[len(request.history) - request.answered :] if goes_on else []
        await offload(partial(text.check_answer, grammar, answer))
    return grammar


def _check_characters(count: int, entry: Entry) -> None:
    if count > (context := entry.world.model.context) * _CHARACTERS_PER_TOKEN:
        raise TooLong(f"a prompt of {count} characters is over the model's context of {context} tokens")


def _check_ids(ids: list[int], entry: Entry) -> None:
    if not ids:
        raise InvalidRequest("prompt is empty once tokenized; give some text")
    check_vocabulary("prompt", ids, entry.world.model.vocabulary)
