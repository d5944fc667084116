"""Checks a request on its arrival at the entry, and turns its prompt into tokens."""

from functools import partial

import msgspec

from peerd.actors.entry import Entry
from peerd.protocol.chat import Prepared
from peerd.protocol.errors import InvalidRequest, TooLong
from peerd.protocol.messages import Generate
from peerd.protocol.model import ModelInfo
from peerd.protocol.options import check_messages, check_options, check_prompt, check_vocabulary

# No tokenizer gives a token for every this many characters, so a longer text is refused unread.
_CHARACTERS_PER_TOKEN = 128


def check_request(request: Generate, model: ModelInfo) -> None:
    vocabulary = model.vocabulary
    check_options(msgspec.structs.asdict(request.options))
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
    if request.messages is not None:
        check_messages(request.messages)
    elif request.prompt is not None:
        check_prompt(request.prompt)
    elif not request.history and (request.options.max_new_tokens != 0 or request.max_length is None):
        raise InvalidRequest("prompt is missing; give some text, token ids or messages")
    if isinstance(request.prompt, list):
        check_vocabulary("prompt", request.prompt, vocabulary)


async def prepare(request: Generate, entry: Entry) -> Prepared:
    return Prepared(await _tokenize(request, entry), request.grammar)


async def _tokenize(request: Generate, entry: Entry) -> list[int]:
    text, context = entry.settings.text, entry.world.model.context
    if request.messages is not None:
        characters = sum(len(message.content) for message in request.messages)
        encode = partial(text.encode_chat, request.messages)
    elif isinstance(request.prompt, str):
        characters = len(request.prompt)
        encode = partial(text.encode, request.prompt, first=not request.history)
    else:
        return request.prompt or []
    if characters > context * _CHARACTERS_PER_TOKEN:
        raise TooLong(f"a prompt of {characters} characters is over the model's context of {context} tokens")
    ids = await entry.settings.offload(encode)
    if not ids:
        raise InvalidRequest("prompt is empty once tokenized; give some text")
    check_vocabulary("prompt", ids, entry.world.model.vocabulary)
    return ids
