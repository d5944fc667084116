"""Which tokens a grammar allows next, through llguidance. Imported only once a request has one."""

import math
import re
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

from peerd.engine.sampler import Ids
from peerd.protocol import limits
from peerd.protocol.errors import InvalidRequest
from peerd.protocol.model import ModelInfo
from peerd.protocol.requests.chat import SCHEMA_TOO_COMPLEX, SchemaTooComplex
from peerd.protocol.span.ledger import common_prefix

# llguidance's own fuel limits bound patterns and masks. Verbose errors would put the answer's text in logs.
_LIMITS = LLParserLimits(max_grammar_size=limits.GRAMMAR_SYMBOLS, verbose_errors=False)
_COMPILER_STACK_BYTES = 256 * 2**20  # only reserved; a grammar within GRAMMAR_BYTES touches far less
_REMEMBERED_VERDICTS = 128  # more than matchers, since each tool's schema gets its own
_MULTIPLE = re.compile(r'"multipleOf"\s*:\s*([0-9.]+)')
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
        self._compiled = lru_cache(limits.COMPILED_GRAMMARS)(self._compile_on_deep_stack)
        self.objection = lru_cache(_REMEMBERED_VERDICTS)(self._objection)

    def compile(self, grammar: str) -> LLMatcher:
        """A matcher of the caller's own. Raises ValueError for a grammar that is not safe to compile."""
        _check_bounds(grammar)
        return self._compiled(grammar)[0].deep_copy()

    def _objection(self, grammar: str) -> str | None:
        """Why the grammar cannot be enforced to the letter. Only entries ask, so no tail judges by time."""
        try:
            _check_bounds(grammar)
        except ValueError as error:
            return str(error)
        matcher, seconds = self._compiled(grammar)
        if problems := [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings():
            return _brief(problems[0])
        return "it takes too long to compile" if seconds > limits.COMPILE_SECONDS else None

    def _compile_on_deep_stack(self, grammar: str) -> tuple[LLMatcher, float]:
        """The compiler recurses through a schema's references, deeper than some systems' threads allow."""
        with ThreadPoolExecutor(1) as thread:
            with _setting_stack_size:
                usual = threading.stack_size(_COMPILER_STACK_BYTES)
                try:
                    compiled = thread.submit(self._compile_timed, grammar)
                finally:
                    threading.stack_size(usual)
            return compiled.result()

    def _compile_timed(self, grammar: str) -> tuple[LLMatcher, float]:
        started = time.thread_time()
        matcher = LLMatcher(self.tokens, grammar, log_level=0, limits=_LIMITS)
        if not matcher.is_error():
            matcher.compute_bitmask()  # some of the work waits for the first mask
        return matcher, time.thread_time() - started


def _check_bounds(grammar: str) -> None:
    """A compilation cannot be interrupted, and llguidance's fuel does not count the remainders it tries."""
    if len(grammar.encode()) > limits.GRAMMAR_BYTES:
        raise ValueError(f"it is over the limit of {limits.GRAMMAR_BYTES:,} bytes")
    common = 1
    for number in _MULTIPLE.findall(grammar):
        common = math.lcm(common, int(number.replace(".", "").strip("0")[:20] or 1))
        if common > limits.SCHEMA_MULTIPLE:
            raise ValueError(
                f"its multipleOf values have no common multiple up to {limits.SCHEMA_MULTIPLE:,}"
            )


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
            raise self._failure()
        return allowed

    def _follow(self, tokens: list[int]) -> None:
        if self._matcher.is_error() or common_prefix(self._followed, tokens) < len(self._followed):
            self._matcher, self._followed = self._vocabulary.compile(self.grammar), []
        fresh = tokens[len(self._followed) :]
        self._followed = tokens
        if fresh and not self._matcher.consume_tokens(fresh):
            raise self._failure()

    def _failure(self) -> ValueError:
        reason = self._matcher.get_error()
        if "doesn't satisfy the grammar" in reason:  # it goes on to quote the answer
            return ValueError("the answer so far does not follow the grammar")
        return SchemaTooComplex(SCHEMA_TOO_COMPLEX)


def _brief(error: object) -> str:
    """llguidance goes on to quote the whole grammar."""
    return str(error).partition("\n")[0].rpartition("failed to compile JSON schema: ")[2][:300]
