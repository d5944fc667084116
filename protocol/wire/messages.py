"""Everything that travels on a link. `docs/protocol.md` shows the conversations.

Readers ignore fields that they don't know, so a release may add one that has a default.
"""

from typing import Annotated, Literal

import msgspec

from peerd.protocol import limits
from peerd.protocol.doctor.examination import DialPeers, DialReport, Examination, Examine
from peerd.protocol.doctor.rehearsal import RehearsedFailure
from peerd.protocol.doctor.status import Status
from peerd.protocol.membership.contact import Contact, PeerId
from peerd.protocol.membership.keys import KeyHistory
from peerd.protocol.membership.records import (
    DefaultModel,
    Intent,
    ModelsState,
    Name,
    PeerRecord,
    Rumour,
    Seconds,
    Serial,
    SignedRecord,
    SpanLoad,
)
from peerd.protocol.membership.stock import AskStock, AskTicket, Stock, Ticket
from peerd.protocol.model import (
    Blocks,
    Count,
    Digest,
    Manifest,
    ModelInfo,
    Positive,
    Sampling,
    Scores,
    Scoring,
    Tensor,
)
from peerd.protocol.requests.chat import ChatMessage, ReplyForm
from peerd.protocol.requests.events import (
    Done,
    Error,
    Progress,
    PromptScores,
    Route,
    RouteLeg,
    Token,
    Waiting,
)
from peerd.protocol.requests.hidden_states import Compute, Fetch, Lengths, Restart, Rows
from peerd.protocol.requests.options import Options

SESSION_SERVICE = "session"
DHT_SERVICE = "dht"
KEYS_SERVICE = "keys"

Tokens = Annotated[list[int], msgspec.Meta(max_length=limits.PROMPT_TOKENS)]


def _snake_case(name: str) -> str:
    return "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in name).lstrip("_")


class _Message(msgspec.Struct, frozen=True, omit_defaults=True, tag=_snake_case):
    pass


# Between a client and a session actor, which also sends the events


class Generate(_Message, frozen=True):
    """One call. It goes on from `history`, so a resumed call and a session's next call look alike."""

    session: Name
    options: Options
    prompt: str | Tokens | None = None
    messages: list[ChatMessage] | None = None
    history: Tokens = []
    unsettled: Count = 0  # how many of the history's last tokens have text that was held back
    shown: Count = 0  # how many characters of those tokens' text the caller has
    max_length: Positive | None = None  # keep a reservation of this many tokens until `Release`
    resumed: bool = False
    lost: Annotated[list[PeerId], msgspec.Meta(max_length=limits.ENTRIES_OFFERED)] = []  # earlier entries
    cut: RehearsedFailure | None = None
    answered: Count = 0  # how many of the history's last tokens were generated since its last prompt
    grammar: str | None = None  # of a resumed call, as it was accepted
    adapter_digest: Digest | None = None  # likewise
    form: ReplyForm = ReplyForm()  # likewise
    unscored: Count = 0  # how many of the history's last tokens still lack their `PromptScores`
    model: Name | None = None  # its digest; None for the swarm's default


class Accepted(_Message, frozen=True):
    """The tokens that follow the history, and where to resume if this entry is lost."""

    prompt: list[int]
    entries: list[Contact]
    grammar: str | None = None
    form: ReplyForm = ReplyForm()
    adapter_digest: Digest | None = None
    model: Name | None = None  # the digest that later calls must give, as the default may change


class Cancel(_Message, frozen=True):
    """Ends the running call, if there still is one."""


class Release(_Message, frozen=True):
    """Gives up the reservations kept between calls. Answered by `Confirmed`."""


class Confirmed(_Message, frozen=True):
    pass


class ListSessions(_Message, frozen=True):
    pass


class SessionInfo(msgspec.Struct, frozen=True):
    id: str
    client: str
    state: str
    seconds: float
    prompt_tokens: int
    completion_tokens: int
    reserved_tokens: int
    legs: list[RouteLeg]
    spares: list[RouteLeg] = []  # `cached` is how far each has come


class Sessions(_Message, frozen=True):
    sessions: list[SessionInfo]


class CancelSession(_Message, frozen=True):
    """Taken only from the peer itself. Answered by `Confirmed` once the session has ended, or `Error`."""

    session: str


# Between a session and its legs, and from leg to leg


class NextLeg(msgspec.Struct, frozen=True):
    leg: Name
    service: Name
    contact: Contact | None  # None: hand the steps back to the entry, which relays them


class OpenLeg(_Message, frozen=True):
    """On a link that kept a reservation, the new leg takes that reservation's place."""

    leg: Name
    session: Name
    model: str
    blocks: Blocks
    tokens: Tokens
    reserve: Positive
    upstream: str  # the precision of the blocks before this leg
    sampling: Sampling
    next: NextLeg | None
    machines: Positive = 1  # how many the route spans, and so how many steps it can compute at once
    scope: Name | None = None  # of rows without token ids, whose caches are private and are not kept
    backward: Lengths = ()  # if any, the leg takes `Rows` of these sequences in place of steps
    adapter: Digest | None = None
    link_wait: float | None = None  # seconds of a full link after which a leg that has sent nothing is `busy`
    scoring: Scoring | None = None  # for the last leg


class LegOpened(_Message, frozen=True):
    known: Count  # the length of the prefix of `tokens` that the leg holds
    load: SpanLoad | None = None  # fresher than its peer's record


class Stay(msgspec.Struct, frozen=True, array_like=True):
    """A step's time on one leg."""

    seconds: Seconds
    working: Seconds  # the part that its turns took
    sharers: Positive  # the open legs of that span


class Step(_Message, frozen=True):
    leg: str
    position: Count
    ids: Annotated[list[int], msgspec.Meta(min_length=1, max_length=limits.STEP_TOKENS)]
    known: tuple[Count, ...]  # what each later leg answered
    samples: Count = 0  # the last leg samples after this many of the last ids
    hidden: Tensor | None = None
    hidden_position: Count = 0
    ahead: bool = False  # even its first id is a guess; it is dropped if that or an earlier one was wrong
    stays: tuple[Stay, ...] | None = None  # unless None, each leg adds its own


class StepDone(_Message, frozen=True):
    end: Count
    sampled: list[int] = []
    scores: list[Scores] = []  # one for each, if the leg was opened with `logprobs`
    prompt_scores: list[Scores] = []  # of those of the step's ids that the leg's `scoring` covers
    stays: tuple[Stay, ...] = ()  # if the step asked, and every leg knows of them and of `ahead`


Fault = Literal["busy", "draining", "peer", "link", "request", "schema"]


class LegFailed(_Message, frozen=True):
    """The leg did not open, or will never run again. It is still closed like any other."""

    fault: Fault
    reason: str


class Vacate(_Message, frozen=True):
    """The leg's span is draining. The leg runs on until it is closed."""

    may_wait: bool = False  # there is still time to warm a successor


class Halt(_Message, frozen=True):
    pass


class CloseLeg(_Message, frozen=True):
    """Answered by exactly one `LegClosed`."""

    keep: bool = False  # keep the reservation for the next `OpenLeg` on this link


class LegClosed(_Message, frozen=True):
    pass


# Between a session and a warm spare, and from the spare to its source. Closing a link ends or refuses it.


class Follow(_Message, frozen=True):
    """Asks a span to cache what a leg with these fields would. Answered by `Followed`, as is each batch."""

    spare: Name
    session: Name
    model: str
    blocks: Blocks
    tokens: Tokens
    reserve: Positive
    upstream: str
    source: NextLeg | None  # the leg or spare before these blocks
    adapter: Digest | None = None
    answer_start: Count = 0
    successor: bool = False  # of a draining leg


class Advance(_Message, frozen=True):
    ids: Tokens  # that the session has gained
    allowed: Count  # the source holds the tokens before this position


class Followed(_Message, frozen=True):
    known: Count


class Borrow(_Message, frozen=True):
    """Asks for a leg's outputs at these ids. Answered by `Lent`, before which no other may be sent."""

    leg: Name
    position: Count
    ids: Annotated[list[int], msgspec.Meta(min_length=1, max_length=limits.STEP_TOKENS)]


class Lent(_Message, frozen=True):
    hidden: Tensor


# To and from a DHT actor


Rumours = Annotated[list[Rumour], msgspec.Meta(max_length=limits.KNOWN_PEERS + 1)]
Versions = Annotated[dict[str, int], msgspec.Meta(max_length=limits.KNOWN_PEERS + 1)]


class Hello(_Message, frozen=True):
    record: SignedRecord
    digests: list[int]  # one for each bucket of the sender's directory


class Welcome(_Message, frozen=True):
    record: SignedRecord
    buckets: list[int] = []  # whose digests differ
    versions: Versions = {}  # of the peers in those buckets
    yours: Rumour | None = None  # if it outranks the caller's record, as one from an earlier run may


class Swap(_Message, frozen=True):
    """Answered by `News` of the `wanted` peers, where the receiver has a higher version than is given."""

    rumours: Rumours
    wanted: Versions


class BecomeNeighbours(_Message, frozen=True, tag="befriend"):
    """Opens a lasting link, on which both neighbours send `News`."""

    record: SignedRecord


class News(_Message, frozen=True):
    rumours: Rumours


class Ping(_Message, frozen=True):
    """Answered by `Confirmed`."""


class DialBack(_Message, frozen=True):
    """Asks the receiver to dial the sender afresh, at the addresses in the sender's record."""

    record: SignedRecord


class DialledBack(_Message, frozen=True):
    reached: bool


class ShareKeys(_Message, frozen=True):
    """To the keys service, which answers with its own once it has stored what was news."""

    history: KeyHistory


class GetRecord(_Message, frozen=True):
    """Answered by a `View` of the receiver alone, with the figures of this moment."""


class GetSwarm(_Message, frozen=True):
    pass


class SwarmInfo(_Message, frozen=True):
    manifest: Manifest  # of the default model
    entries: list[Contact]
    others: Annotated[list[Manifest], msgspec.Meta(max_length=limits.MODELS)] = []
    serial: Serial = 0  # of the default

    @property
    def manifests(self) -> list[Manifest]:
        return [self.manifest, *self.others]

    @property
    def default(self) -> DefaultModel:
        return DefaultModel(self.serial, self.manifest.digest)


class GetStatus(_Message, frozen=True):
    model: str | None = None  # a name or a digest


class StatusReport(_Message, frozen=True):
    status: Status


# To and from the DHT actor of the same peer, which also hears `SpanLoad` and `Intent`


class EntryLoad(_Message, frozen=True):
    sessions: int


class ModelsReport(_Message, frozen=True):
    own: str  # the digest of the model whose blocks this peer holds
    open: list[ModelInfo]
    state: ModelsState


class Watch(_Message, frozen=True):
    """Asks for a `View` now and at each change."""


class View(_Message, frozen=True):
    live: list[PeerRecord]


class Suspect(_Message, frozen=True):
    peer: str


class Probe(_Message, frozen=True):
    """Someone waits for blocks: try the peers that are gone without waiting for their turn."""


class Announce(_Message, frozen=True):
    """Answered by `Confirmed` once every peer within reach has this one's record."""


class LinkLost(msgspec.Struct, frozen=True):
    """The last thing that a link delivers, unless its owner closed it. It never travels."""

    reason: str
    peer_lost: bool = False  # the whole connection went, not only this link


WireMessage = (
    Generate
    | Compute
    | Restart
    | Fetch
    | Rows
    | Accepted
    | Route
    | Waiting
    | Progress
    | PromptScores
    | Token
    | Done
    | Error
    | Cancel
    | Release
    | Confirmed
    | ListSessions
    | Sessions
    | CancelSession
    | OpenLeg
    | LegOpened
    | Step
    | StepDone
    | LegFailed
    | Vacate
    | Halt
    | CloseLeg
    | LegClosed
    | Follow
    | Advance
    | Followed
    | Borrow
    | Lent
    | Hello
    | Welcome
    | Swap
    | BecomeNeighbours
    | News
    | Ping
    | DialBack
    | DialledBack
    | ShareKeys
    | GetRecord
    | GetSwarm
    | SwarmInfo
    | GetStatus
    | StatusReport
    | Examine
    | Examination
    | DialPeers
    | DialReport
    | AskStock
    | Stock
    | AskTicket
    | Ticket
    | SpanLoad
    | Intent
    | EntryLoad
    | ModelsReport
    | Watch
    | View
    | Suspect
    | Probe
    | Announce
)
Message = WireMessage | LinkLost
