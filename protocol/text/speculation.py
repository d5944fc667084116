"""Guesses the next tokens, and keeps track of how often it is right. A wrong guess costs only time."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field

# How many of the last tokens were seen before. The more, the likelier that what followed comes again.
_MATCH_LENGTHS = (2, 3, 4, 8, 16)
_MATCH_PRIORS = (0.25, 0.35, 0.5, 0.7, 0.85)
_COPYING = 8  # a match so long is a copy, which is likely to go on after an edit
_EDIT_TOKENS = 6  # the most that such an edit takes out, or puts in
_RESUMING_PRIOR = 0.7
_DRAFT_PRIOR = 0.7
_SEARCHED_TOKENS = 32768


@dataclass
class Odds:
    """How often a kind of guess has been right, lately."""

    right: float
    tried: float

    @classmethod
    def presumed(cls, chance: float) -> "Odds":
        return cls(3 * chance, 3)

    @property
    def chance(self) -> float:
        return self.right / self.tried

    def score(self, right: float, weight: float = 1) -> None:
        fade = 1 - 0.03 * weight
        self.right = self.right * fade + right * weight
        self.tried = self.tried * fade + weight


class TextGuesser:
    """Guesses that the text goes on as it did the last time that it ended this way."""

    def __init__(self, tokens: Sequence[int]) -> None:
        # A character for each token, because `str.rfind` searches at the speed of C.
        self._text = "".join(map(chr, tokens[-_SEARCHED_TOKENS:]))
        self._odds = [Odds.presumed(chance) for chance in _MATCH_PRIORS]
        self._matched = self._source = 0
        self._resuming_odds = Odds.presumed(_RESUMING_PRIOR)
        self._resumed = False  # the match is one token long, just past the place where a copy broke off
        self._broke_off = 0  # that place
        self._since_break = _EDIT_TOKENS
        self._search()

    def add(self, token: int) -> None:
        """Scores the guess for this position whether or not it was sent, so learning costs nothing."""
        right = self._matched > 0 and self._text[self._source] == chr(token)
        if self._matched:
            self._odds_of(0).score(right)
        copying = self._matched >= _COPYING
        if copying and not right and not self._resumed:
            self._broke_off, self._since_break = self._source, 0
        dropped = len(self._text) > _SEARCHED_TOKENS
        self._text = self._text[dropped:] + chr(token)
        self._broke_off, self._resumed = max(0, self._broke_off - dropped), False
        if copying and right:
            self._matched, self._source = self._matched + 1, self._source + 1 - dropped
        else:
            self._search()
            if self._matched < _COPYING and self._since_break < _EDIT_TOKENS:
                self._resume()
        self._since_break += 1

    @property
    def matches(self) -> bool:
        return self._matched > 0

    def guess(self, count: int) -> list[int]:
        if not self._matched:
            return []
        cycle = self._text[self._source : self._source + count]  # a repeating text runs into its own end
        return [ord(cycle[index % len(cycle)]) for index in range(count)]

    def chances(self, count: int) -> list[float]:
        """Of each guess, if those before it are right."""
        return [self._odds_of(index).chance for index in range(count if self._matched else 0)]

    def _search(self) -> None:
        """A longer match cannot end after the latest shorter one, so the text is passed over only once."""
        self._matched = self._source = 0
        for length in _MATCH_LENGTHS:
            start = self._text.rfind(self._text[-length:], 0, self._source or -1)
            if start < 0 or not self._text:
                return
            self._matched, self._source = length, start + length

    def _resume(self) -> None:
        end = min(self._broke_off + _EDIT_TOKENS, len(self._text) - 1)
        if (found := self._text.find(self._text[-1], self._broke_off, end)) >= 0:
            self._matched, self._source, self._resumed = _COPYING, found + 1, True

    def _odds_of(self, index: int) -> Odds:
        if self._resumed and not index:
            return self._resuming_odds
        return self._odds[bisect.bisect_right(_MATCH_LENGTHS, self._matched + index) - 1]


@dataclass
class DraftRecord:
    """What a draft model's guesses have been worth."""

    odds: Odds = field(default_factory=lambda: Odds.presumed(_DRAFT_PRIOR))
    seconds: float = 0.0  # for one guess

    def time(self, seconds: float) -> None:
        self.seconds += (0.3 if self.seconds else 1) * (seconds - self.seconds)

    def rest(self) -> None:
        """An unused draft is not scored, so hope returns slowly, until it gets another try."""
        self.odds.score(_DRAFT_PRIOR, weight=0.1)
        self.seconds *= 0.998
