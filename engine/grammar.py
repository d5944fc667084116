"""Which tokens a grammar allows next, through llguidance. Imported only once a request has one."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

from peerd.engine.sampler import Ids
from peerd.protocol import limits
from peerd.protocol.errors import InvalidRequest
from peerd.protocol.ledger import common_prefix
from peerd.protocol.model import ModelInfo

# Verbose errors would put the answer's text in logs.
_LIMITS = LLParserLimits(max_grammar_size=limits.GRAMMAR_SYMBOLS, verbose_errors=False)
_COMPILER_STACK_BYTES = 64 * 2**20
_setting_stack_size = threading.Lock()


class Vocabulary:
    """A model's tokens as llguidance sees them. Slow to make, and safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer, model: ModelInfo) -> None:
        self.size = model.vocabulary
        self.end_tokens = sorted(token for token in model.end_tokens if token < self.size)
        if not self.end_tokens:
            raise InvalidRequest("this model has no end token, so it cannot finish a schema or a tool call")
        # The head may be padded beyond the tokenizer, or lack its last added tokens.
        size = max(self.size, tokenizer.get_vocab_size(with_added_tokens=True))
        try:
            tokens = LLTokenizer(tokenizer.to_str(), size, self.end_tokens, [])
        except ValueError as error:
            raise InvalidRequest(f"this model's tokenizer cannot follow a schema: {_brief(error)}") from None
        # A call of its own, since each holds the GIL and so delays the peer's heartbeats.
        self.tokens = tokens.with_slices(LLTokenizer.json_slices())

    def compile(self, grammar: str) -> LLMatcher:
        """The compiler recurses through a schema's references, deeper than some systems' threads allow."""
        with ThreadPoolExecutor(1) as thread:
            with _setting_stack_size:
                usual = threading.stack_size(_COMPILER_STACK_BYTES)
                try:
                    matcher = thread.submit(LLMatcher, self.tokens, grammar, log_level=0, limits=_LIMITS)
                finally:
                    threading.stack_size(usual)
            return matcher.result()

    def objection(self, grammar: str) -> str | None:
        """Why the grammar cannot be enforced to the letter."""
        if len(grammar.encode()) > limits.GRAMMAR_BYTES:
            return f"it is over the limit of {limits.GRAMMAR_BYTES:,} bytes"
        matcher = self.compile(grammar)
        if not matcher.is_error():
            matcher.compute_bitmask()
        problems = [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings()
        return _brief(problems[0]) if problems else None


class Follower:
    """One grammar's matcher. What it allows depends only on the answer given, not on earlier calls."""

    def __init__(self, vocabulary: Vocabulary, grammar: str) -> None:
        self.grammar = grammar
        self._vocabulary = vocabulary
        self._matcher = vocabulary.compile(grammar)
        self._followed: list[int] = []

    def allowed(self, answer: Sequence[int]) -> Ids:
        """Raises ValueError if `answer` breaks the grammar, or the grammar outgrows its limits."""
        ends = self._vocabulary.end_tokens
        tokens = list(answer)
        while tokens and tokens[-1] in ends:
            tokens.pop()
        self._follow(tokens)
        if len(tokens) < len(answer):
            return np.array(ends, np.intp)
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.flatnonzero(np.unpackbits(bits, count=self._vocabulary.size, bitorder="little"))
        if self._matcher.is_error() or not len(allowed):
            raise ValueError(f"the schema cannot be followed further: {_brief(self._matcher.get_error())}")
        return allowed

    def _follow(self, tokens: list[int]) -> None:
        if self._matcher.is_error() or common_prefix(self._followed, tokens) < len(self._followed):
            self._matcher, self._followed = self._vocabulary.compile(self.grammar), []
        fresh = tokens[len(self._followed) :]
        self._followed = tokens
        if fresh and not self._matcher.consume_tokens(fresh):
            raise ValueError("the answer so far does not follow the grammar")


def _brief(error: object) -> str:
    """llguidance goes on to quote the whole grammar."""
    return str(error).partition("\n")[0].rpartition("failed to compile JSON schema: ")[2][:300]
