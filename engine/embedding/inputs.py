"""Turns a request's inputs into batches of tokens."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, normalizers

from peerd.engine.embedding.recipe import Recipe
from peerd.protocol import limits
from peerd.protocol.errors import InvalidRequest, TooLong

_PADDING_SHARE = 0.1  # of a batch, past which a second batch is cheaper


class Row(NamedTuple):
    tokens: NDArray[np.int32]
    unpooled: int = 0  # leading tokens, of a prompt that the vector leaves out


class Inputs:
    def __init__(
        self, tokenizer: Tokenizer, special: Collection[int], recipe: Recipe, max_tokens: int, keep_end: bool
    ) -> None:
        """With `keep_end`, an input that is cut loses its start."""
        tokenizer.no_padding()
        tokenizer.no_truncation()
        if recipe.lower_case:
            others = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
            tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])
        self.max_tokens = max_tokens
        self._tokenizer = tokenizer
        self._keep_end = keep_end
        self._prompt = recipe.prompt
        self._vocabulary = tokenizer.get_vocab_size()
        probe = tokenizer.encode("a")
        own = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        self._opening: list[int] = probe.ids[: own[0]]
        self._closing: list[int] = probe.ids[own[-1] + 1 :]
        self._room = max(0, max_tokens - len(self._opening) - len(self._closing))
        self._unpooled = 0
        if recipe.prompt and not recipe.include_prompt:
            prompt = tokenizer.encode(recipe.prompt).ids
            self._unpooled = len(prompt) - (prompt[-1] in special)

    def row(self, given: str | list[int], name: str, *, truncate: bool) -> Row:
        """`name` is the input's, for messages."""
        if isinstance(given, str):
            tokens, unpooled = self._tokenize(self._prompt + given, name, truncate), self._unpooled
        else:
            tokens, unpooled = self._unframe(given, name), 0
        if (extra := len(tokens) - self._room) > 0:
            if not truncate:
                raise self._too_long(name, f"{self.max_tokens + extra:,} tokens")
            tokens = tokens[extra:] if self._keep_end else tokens[: self._room]
        row = Row(np.array([*self._opening, *tokens, *self._closing], np.int32), unpooled)
        if len(row.tokens) <= unpooled:
            raise InvalidRequest(f"{name} has no tokens to embed; leave it out")
        return row

    def _tokenize(self, text: str, name: str, truncate: bool) -> list[int]:
        if len(text) > (most := self.max_tokens * limits.EMBEDDING_TOKEN_CHARACTERS):
            if not truncate:
                raise self._too_long(name, f"{len(text):,} characters")
            text = text[-most:] if self._keep_end else text[:most]
        # Unlike `encode`, this releases the GIL.
        tokens: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return tokens

    def _unframe(self, tokens: list[int], name: str) -> list[int]:
        """Only the special tokens around them tell this model's ids from those of OpenAI's tokenizer."""
        opening, closing = self._opening, self._closing
        inner = tokens[len(opening) : len(tokens) - len(closing)]
        if not opening and not closing:
            fault = "this model's cannot be told from another tokenizer's"
        elif tokens != [*opening, *inner, *closing] or not all(0 <= id < self._vocabulary for id in inner):
            frame = ", ".join(map(str, [*opening, "...", *closing]))
            fault = f"they are not this model's, which are below {self._vocabulary:,} and go [{frame}]"
        else:
            return inner
        raise InvalidRequest(
            f"{name} holds token ids, and {fault}. Send text; in LangChain, give OpenAIEmbeddings "
            "check_embedding_ctx_length=False"
        )

    def _too_long(self, name: str, size: str) -> TooLong:
        return TooLong(
            f"{name} has {size}, and this model's maximum context length is {self.max_tokens:,} tokens; "
            "split it into shorter inputs"
        )


def batches(rows: Sequence[Row]) -> Iterator[list[int]]:
    """The rows' indices, in groups of like length that are short enough to take turns with other work."""
    batch: list[int] = []
    tokens = 0
    for index in sorted(range(len(rows)), key=lambda index: -len(rows[index].tokens)):
        length = len(rows[index].tokens)
        padded = (len(batch) + 1) * len(rows[batch[0]].tokens) if batch else 0
        wasted = padded - tokens - length
        if padded > limits.EMBEDDING_BATCH_TOKENS or wasted > _PADDING_SHARE * limits.EMBEDDING_BATCH_TOKENS:
            yield batch
            batch, tokens = [], 0
        batch.append(index)
        tokens += length
    if batch:
        yield batch
