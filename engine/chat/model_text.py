"""The tokenizer and chat template, giving the same ids as transformers' `AutoTokenizer`."""

import re
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import msgspec
from tokenizers import Tokenizer, models, pre_tokenizers

from peerd.engine.chat.chat_template import ChatTemplate
from peerd.engine.chat.conversation import Conversation
from peerd.engine.chat.infilling import find_infilling
from peerd.engine.files.checkpoint import TOKENIZER, Checkpoint, folder_of, read_json
from peerd.engine.files.gguf.text_files import FIM_TOKENS
from peerd.engine.files.notices import notices
from peerd.engine.files.sources import NAMED_TEMPLATES
from peerd.engine.files.weights import damaged
from peerd.protocol.engine import Check
from peerd.protocol.errors import InvalidRequest, SetupError
from peerd.protocol.model import ModelInfo
from peerd.protocol.requests.chat import ChatMessage, ReplyForm, Thinking
from peerd.protocol.requests.options import Options
from peerd.protocol.text.replies.formats import is_marker, own_markers

if TYPE_CHECKING:
    from peerd.engine.chat.grammar import Follower, Vocabulary

# transformers runs tokenizer.json as it stands for these classes, and rebuilds it for most others.
PLAIN_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")
GPT2_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
_QUICKLY_INDEXED_TOKENS = 2**16
_LONE_CHARACTER = "\N{SNOWMAN}"  # which joins no token with what follows it

# Byte-level vocabularies write a printable byte as itself, and number the others from U+0100.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class ModelText:
    def __init__(
        self,
        tokenizer: Tokenizer,
        conversation: Conversation | None,
        model: ModelInfo,
        fim_tokens: Sequence[int] = (),
    ) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer
        self._conversation = conversation
        self._model = model
        self._vocabulary: Vocabulary | None = None
        self._making_vocabulary = threading.Lock()
        self._added = tokenizer.get_added_tokens_decoder()
        self._markers = {added.content: id_ for id_, added in self._added.items() if is_marker(added.content)}
        self._byte_level = "ByteLevel" in repr(tokenizer.decoder)
        self._infilling = find_infilling(tokenizer.token_to_id, fim_tokens)

    def encode(self, text: str, *, first: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequest(f"prompt: character {error.start} is not valid Unicode") from error
        # Only the batch calls release the GIL.
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=first)[0].ids
        return ids

    def encode_gap(self, prefix: str, suffix: str, *, first: bool) -> list[int]:
        if self._infilling is None:
            raise InvalidRequest(
                "suffix needs a model with fill-in-the-middle tokens, such as Qwen2.5-Coder, and this one "
                "has none; leave it out"
            )
        # SentencePiece puts a space before a text, which a suffix must not get.
        lone, after = (self.encode(_LONE_CHARACTER + text, first=False) for text in ("", suffix))
        after = after[len(lone) :] if after[: len(lone)] == lone else self.encode(suffix, first=False)
        start = takewhile(lambda token: token != lone[0], self.encode(_LONE_CHARACTER, first=first))
        return [*start, *self._infilling.arrange(self.encode(prefix, first=False), after)]

    def gap_ends(self) -> frozenset[int]:
        return self._infilling.ends if self._infilling else frozenset()

    def render_chat(self, messages: Sequence[ChatMessage], options: Options) -> tuple[str, ReplyForm]:
        if self._conversation is None:
            raise InvalidRequest(
                "this model has no chat template (in tokenizer_config.json, chat_template.jinja or its GGUF "
                "file), so it takes no messages. Send a plain prompt, as `swarmctl generate` does, or serve "
                "a copy that has one."
            )
        if not messages:
            raise InvalidRequest("messages: there must be at least one")
        prompt, form = self._conversation.render(messages, options)
        special = {token: marker for marker, token in self._markers.items() if self._added[token].special}
        return prompt, msgspec.structs.replace(form, special=own_markers(form, special))

    def thinking(self) -> Thinking:
        return self._conversation.thinking() if self._conversation else Thinking()

    def grammar(self, options: Options, form: ReplyForm, check: Check) -> str:
        from peerd.engine.chat.reply_grammar import write_grammar

        vocabulary = self._grammar_vocabulary()
        with vocabulary.judging(check) as judge:
            return write_grammar(options, form, vocabulary, self._markers, judge)

    def check_answer(self, grammar: str, answer: Sequence[int], check: Check) -> None:
        with self._grammar_vocabulary().judging(check) as judge:
            if objection := judge(grammar):
                raise InvalidRequest(f"the grammar cannot be enforced: {objection}")
        if not answer:
            return
        try:
            self.follower(grammar, check).allowed(answer)
        except ValueError:
            raise InvalidRequest(
                "json_schema does not fit what was generated since the last prompt; give a new prompt"
            ) from None

    def follower(self, grammar: str, check: Check) -> "Follower":
        from peerd.engine.chat.grammar import Follower

        vocabulary = self._grammar_vocabulary()
        return Follower(vocabulary, grammar, vocabulary.compile(grammar, check))

    def index_large_vocabulary(self) -> None:
        """Indexing holds the GIL. Left to the first schema, a large one could silence a busy peer."""
        if self._model.vocabulary > _QUICKLY_INDEXED_TOKENS:
            with suppress(InvalidRequest):  # for a request with a schema to hear
                self._grammar_vocabulary()

    def _grammar_vocabulary(self) -> "Vocabulary":
        from peerd.engine.chat.grammar import Vocabulary

        with self._making_vocabulary:
            self._vocabulary = self._vocabulary or Vocabulary(self._tokenizer, self._model)
            return self._vocabulary

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(list(ids), skip_special_tokens=True)
        return text

    def spell(self, ids: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(list(ids), skip_special_tokens=False)
        return text

    def piece(self, token: int) -> bytes:
        if added := self._added.get(token):
            return str(added.content).encode()
        written: str = self._tokenizer.id_to_token(token) or ""
        if self._byte_level:
            return bytes(_BYTE_OF.get(letter, 0) for letter in written)
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", written):
            return bytes.fromhex(byte[1])
        return written.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()


_in_use: WeakValueDictionary[str, ModelText] = WeakValueDictionary()


def load_text(checkpoint: Checkpoint) -> ModelText:
    """A peer's entry and its last span share one, since a large vocabulary is costly."""
    key = str(sorted(checkpoint.info.manifest.all_files.items()))
    return _in_use.get(key) or _in_use.setdefault(key, _read_text(checkpoint))


def _read_text(checkpoint: Checkpoint) -> ModelText:
    settings = read_json(checkpoint.files, "tokenizer_config.json", dict[str, Any])
    if "added_tokens_decoder" not in settings:
        settings |= read_json(checkpoint.files, "special_tokens_map.json", dict[str, Any])
    tokenizer, special_tokens = _from_plain_files(checkpoint, settings) or _from_transformers(checkpoint)
    sources = [_template_source(checkpoint, settings, name) for name in ("default", "tool_use")]
    templates = [ChatTemplate(source, special_tokens) for source in sources if source]
    # transformers itself ignores it for BPE.
    if settings.get("clean_up_tokenization_spaces") and not isinstance(tokenizer.model, models.BPE):
        notices().warning("clean_up_tokenization_spaces is not applied", model=checkpoint.info.manifest.name)
    conversation = Conversation(templates[0], templates[-1]) if templates else None
    return ModelText(tokenizer, conversation, checkpoint.info, settings.get(FIM_TOKENS) or ())


def _from_plain_files(
    checkpoint: Checkpoint, settings: Mapping[str, Any]
) -> tuple[Tokenizer, Mapping[str, Any]] | None:
    """None wherever transformers might make something else of the files."""
    kind = str(settings.get("tokenizer_class")).removesuffix("Fast")
    gpt2 = kind == "GPT2Tokenizer" or (kind == "None" and checkpoint.config.get("model_type") == "gpt2")
    if TOKENIZER not in checkpoint.files or not (gpt2 or kind in PLAIN_CLASSES):
        return None
    try:
        tokenizer = Tokenizer.from_file(str(checkpoint.files[TOKENIZER]))
    except Exception as error:  # The library raises nothing narrower.
        raise damaged(checkpoint.files[TOKENIZER], f"is not valid ({error})") from error
    if gpt2:
        if tokenizer.normalizer is not None:
            return None
        # This class ignores the file's own rule for splitting words.
        prefix = bool(settings.get("add_prefix_space"))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix)

    named = {
        name: _content(token)
        for name, token in ((GPT2_TOKENS if gpt2 else {}) | dict(settings)).items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
    extra = settings.get("extra_special_tokens") or ()
    if isinstance(extra, dict):
        named, extra = named | {name: _content(token) for name, token in extra.items()}, ()
    listed = [*(settings.get("additional_special_tokens") or ()), *extra]
    added = {token.content: token.special for token in tokenizer.get_added_tokens_decoder().values()}
    declared = (settings.get("added_tokens_decoder") or {}).values()
    complete = (
        all(added.get(_content(token)) for token in [*named.values(), *listed])
        and all(added.get(_content(token)) == token.get("special", False) for token in declared)
        and added.keys() >= read_json(checkpoint.files, "added_tokens.json", dict[str, int]).keys()
        and not settings.get("split_special_tokens")
    )
    return (tokenizer, named) if complete else None


def _from_transformers(checkpoint: Checkpoint) -> tuple[Tokenizer, Mapping[str, Any]]:
    import transformers
    from transformers.models.auto.tokenization_auto import AutoTokenizer

    transformers.logging.set_verbosity_error()
    try:
        loaded: Any = AutoTokenizer.from_pretrained(
            folder_of(checkpoint), trust_remote_code=False, local_files_only=True
        )
        return loaded.backend_tokenizer, loaded.special_tokens_map
    except Exception as error:  # Each tokenizer class fails in its own way.
        reason = " ".join(str(error).split())[:200]
        raise SetupError(
            f"Cannot load the tokenizer of {checkpoint.info.manifest.name} ({reason}). "
            f"Use a copy of the model with a valid {TOKENIZER}: peerd never runs a model's own code."
        ) from error


def _template_source(checkpoint: Checkpoint, settings: Mapping[str, Any], name: str) -> str | None:
    files = checkpoint.files
    if path := files.get(NAMED_TEMPLATES[name]) or files.get("chat_template.jinja"):
        return path.read_text(encoding="utf-8", errors="replace")
    source = settings.get("chat_template")
    source = source or read_json(checkpoint.files, "chat_template.json", dict[str, Any]).get("chat_template")
    if isinstance(source, list):
        source = next((entry.get("template") for entry in source if entry.get("name") == name), None)
    return source if isinstance(source, str) else None


def _content(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else str(token.get("content"))
