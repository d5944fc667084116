"""Chooses the few positions at which a sequence keeps snapshots."""

from enum import IntEnum

# A sequence earns a snapshot with each this many positions, up to its limit, and takes a new one as often.
INTERVAL = 128

RECURRENT_SNAPSHOTS = 4
# Each is a whole window, so more would undo the saving.
WINDOW_SNAPSHOTS = 2
# With its snapshots, a longer window would hardly ever have anything to forget.
LONGEST_WINDOW = 8192

# A landmark's snapshot lies at least this far before it: templates rewrite a prompt's last tokens too.
_MARGIN = 16


class _Landmark(IntEnum):
    """Where a later request is likely to differ. The first is the most worth keeping."""

    TURN = 0  # the end of the first prompt since it last went back, after which templates drop reasoning
    FORK = 1  # the end of its longest replay, such as that of a system prompt that many chats share
    PROMPT = 2  # the end of its last prompt


class Snapshots:
    def __init__(self, most: int) -> None:
        self.lengths: list[int] = []
        self._most = most
        self._landmarks: dict[_Landmark, int] = {}
        self._fork = 0  # the position that it last had to go back to
        self._longest_replay = 0

    def copy(self) -> "Snapshots":
        other = Snapshots(self._most)
        other.lengths, other._landmarks = list(self.lengths), dict(self._landmarks)
        other._longest_replay = self._longest_replay
        return other

    def go_back(self, start: int, wanted: int, reached: int) -> None:
        """The sequence was cut from `start` positions to `wanted`, and its state to `reached`."""
        self._keep([length for length in self.lengths if length <= reached])
        if start - wanted > _MARGIN:
            self._landmarks.pop(_Landmark.TURN, None)
        if _Landmark.FORK not in self._landmarks:
            self._longest_replay = 0
        if wanted - reached > max(self._longest_replay, 2 * INTERVAL):
            self._fork, self._longest_replay = wanted, wanted - reached
        elif wanted < self._fork:
            self._fork = 0

    def before_step(self, start: int, end: int, prompt: int, *, replayed: bool) -> bool:
        """Returns whether `lengths` changed. The only one that it adds is `start`."""
        marks = []
        if start <= prompt - _MARGIN < end:
            marks += [_Landmark.PROMPT, *({_Landmark.TURN} - self._landmarks.keys())]
        if start <= self._fork - _MARGIN < end:
            marks, self._fork = [*marks, _Landmark.FORK], 0
        # A draft model goes back again and again, and should not replay the same positions each time.
        if not (marks or replayed or start // INTERVAL > max(self.lengths, default=0) // INTERVAL):
            return False
        self._landmarks |= dict.fromkeys(marks, start)

        def worth(length: int) -> float:
            """Round numbers of intervals last longer, so snapshots thin out with their distance."""
            intervals = length // INTERVAL
            return (intervals & -intervals) / (start - length + INTERVAL)

        landmarks = [self._landmarks[mark] for mark in sorted(self._landmarks)]
        latest = [start, *self.lengths[-1:]]
        ranked = dict.fromkeys([*landmarks, *latest, *sorted(self.lengths, key=worth, reverse=True)])
        before = self.lengths
        self._keep([length for length in ranked if length >= INTERVAL][: min(self._most, start // INTERVAL)])
        return self.lengths != before

    def _keep(self, lengths: list[int]) -> None:
        self.lengths = sorted(lengths)
        self._landmarks = {mark: length for mark, length in self._landmarks.items() if length in lengths}
