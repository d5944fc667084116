"""Which tokens a grammar allows next, through llguidance. Imported only once a request has one."""

import hashlib
import math
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import lru_cache, partial

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

from peerd.engine.chat.grammar_trial import COMPILER_STACK_BYTES, Trial, Verdict
from peerd.engine.sampler import Ids
from peerd.protocol import limits
from peerd.protocol.engine import Check
from peerd.protocol.errors import InvalidRequest
from peerd.protocol.model import ModelInfo
from peerd.protocol.requests.chat import SCHEMA_TOO_COMPLEX, SchemaTooComplex

# Why a grammar cannot be enforced to the letter, if it cannot.
Objection = Callable[[str], str | None]

# llguidance's own fuel limits bound patterns and masks. Verbose errors would put the answer's text in logs.
_LIMITS = LLParserLimits(max_grammar_size=limits.GRAMMAR_SYMBOLS, verbose_errors=False)
_REMEMBERED_VERDICTS = 8 * limits.TOOLS  # each tool's schema gets its own
_TOO_SLOW = "it takes too long to compile"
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
        except BaseException as error:
            # It panics over a token of a kilobyte, and a panic's class cannot be imported.
            if not isinstance(error, ValueError) and type(error).__name__ != "PanicException":
                raise
            raise InvalidRequest(f"this model's tokenizer cannot follow a schema: {_brief(error)}") from None
        # A call of its own, since each holds the GIL and so delays the peer's heartbeats.
        self.tokens = tokens.with_slices(LLTokenizer.json_slices())
        self._compiled = lru_cache(limits.COMPILED_GRAMMARS)(self._compile_on_deep_stack)
        self._verdicts: dict[bytes, Verdict] = {}  # by the grammar's hash, oldest first
        self._remembering = threading.Lock()

    def compile(self, grammar: str, check: Check) -> LLMatcher:
        """A shared matcher, only to be copied. Raises ValueError for a grammar that is not safe to compile.

        It is more patient than an entry, so that a slower machine follows what a faster one accepted.
        """
        _check_bounds(grammar)
        with closing(Trial(self.tokens.vocab_size, limits.LEG_COMPILE_SECONDS, check)) as trial:
            if not self._verdict(trial, grammar).finished:
                raise ValueError(f"the grammar cannot be followed: {_TOO_SLOW}")
        check()  # what follows cannot be stopped
        return self._compiled(grammar)

    @contextmanager
    def judging(self, check: Check) -> Iterator[Objection]:
        """For all the schemas of one request, at its entry."""
        with closing(Trial(self.tokens.vocab_size, limits.COMPILE_SECONDS, check)) as trial:
            yield partial(self._objection, trial)

    def _objection(self, trial: Trial, grammar: str) -> str | None:
        if trial.spent > limits.REQUEST_COMPILE_SECONDS:
            raise InvalidRequest("tools: their schemas take too long to compile; give fewer or simpler ones")
        try:
            _check_bounds(grammar)
        except ValueError as error:
            return str(error)
        problems, _, finished = self._verdict(trial, grammar)
        return next(iter(problems), None) if finished else _TOO_SLOW

    def _verdict(self, trial: Trial, grammar: str) -> Verdict:
        key = hashlib.sha256(grammar.encode()).digest()
        verdict = self._verdicts.get(key)
        if verdict is None or not (verdict.finished or verdict.seconds >= trial.seconds):
            verdict = trial.judge(grammar)
            verdict = verdict._replace(problems=list(map(_brief, verdict.problems)))
        with self._remembering:
            self._verdicts.pop(key, None)
            self._verdicts[key] = verdict
            if len(self._verdicts) > _REMEMBERED_VERDICTS:
                del self._verdicts[next(iter(self._verdicts))]
        return verdict

    def _compile_on_deep_stack(self, grammar: str) -> LLMatcher:
        """The compiler recurses through a schema's references, deeper than some systems' threads allow."""
        with ThreadPoolExecutor(1) as thread:
            with _setting_stack_size:
                usual = threading.stack_size(COMPILER_STACK_BYTES)
                try:
                    compiled = thread.submit(self._compile, grammar)
                finally:
                    threading.stack_size(usual)
            return compiled.result()

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self.tokens, grammar, log_level=0, limits=_LIMITS)
        if not matcher.is_error():
            matcher.compute_bitmask()  # some of the work waits for the first mask
        return matcher


def _check_bounds(grammar: str) -> None:
    """llguidance's fuel does not count the remainders that it tries."""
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
    """One grammar's matcher, which reads each token once. Whoever replaces tokens must `rewind` it."""

    def __init__(self, vocabulary: Vocabulary, grammar: str, unused: LLMatcher) -> None:
        self.grammar = grammar
        self._vocabulary = vocabulary
        self._unused = unused
        self._restart(start=0)

    def fresh(self) -> "Follower":
        return Follower(self._vocabulary, self.grammar, self._unused)

    def _restart(self, start: int) -> None:
        self._matcher = self._unused.deep_copy()
        # Positions: between the last two lie only end tokens, which the matcher is not given.
        self._start = self._consumed = self._read = start

    def rewind(self, position: int) -> None:
        position = max(position, self._start)
        self._read = min(self._read, position)
        if position < self._consumed:
            if self._matcher.rollback(self._consumed - position):
                self._consumed = position
            else:
                self._restart(self._start)

    def allowed(self, tokens: Sequence[int], start: int = 0, end: int | None = None) -> Ids:
        """What may follow the answer `tokens[start:end]`.

        Raises ValueError if that breaks the grammar, or the grammar outgrows its limits.
        """
        if start != self._start or self._matcher.is_error():
            self._restart(start)
        self._follow(tokens, len(tokens) if end is None else end)
        if self._consumed < self._read:
            return np.array(self._vocabulary.end_tokens, np.intp)
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.flatnonzero(np.unpackbits(bits, count=self._vocabulary.size, bitorder="little"))
        if self._matcher.is_error() or not len(allowed):
            raise self._failure()
        return allowed

    def _follow(self, tokens: Sequence[int], end: int) -> None:
        self.rewind(end)
        fresh = list(tokens[self._read : end])
        while fresh and fresh[-1] in self._vocabulary.end_tokens:
            fresh.pop()
        if fresh:
            first, self._consumed = self._consumed, self._read + len(fresh)
            if not self._matcher.consume_tokens(list(tokens[first : self._consumed])):
                raise self._failure()
        self._read = max(self._read, end)

    def _failure(self) -> ValueError:
        reason = self._matcher.get_error()
        if "doesn't satisfy the grammar" in reason:  # it goes on to quote the answer
            return ValueError("the answer so far does not follow the grammar")
        return SchemaTooComplex(SCHEMA_TOO_COMPLEX)


def _brief(error: object) -> str:
    """llguidance goes on to quote the whole grammar."""
    return str(error).partition("\n")[0].rpartition("failed to compile JSON schema: ")[2][:300]
