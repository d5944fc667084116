"""The parsers that face other people's bytes, each with valid samples and the one error it may raise."""

import base64
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

from peerd.daemon.settings.peer_settings import parse_config
from peerd.protocol.doctor.status import peer_status
from peerd.protocol.errors import ClosedLeg, InvalidRequest, SetupError
from peerd.protocol.membership.contact import Address, Contact
from peerd.protocol.membership.invite import Invite, parse_invite
from peerd.protocol.membership.records import PeerRecord, SignedRecord, SpanLoad
from peerd.protocol.membership.signing import BadRecord, check_record
from peerd.protocol.model import Blocks, Manifest, ModelInfo, Sampling, Tensor
from peerd.protocol.requests import events
from peerd.protocol.requests.chat import ChatMessage
from peerd.protocol.requests.options import Options
from peerd.protocol.wire import messages
from peerd.protocol.wire.frames import (
    Frame,
    FrameReader,
    Greeting,
    Kind,
    Malformed,
    decode_message,
    encode_message,
)
from tests.protocol.swarms import holder

CONTACT = Contact("12D3Koo", (Address("192.0.2.7", 7433), Address("::1", 1)))
INVITE = Invite(bytes(range(32)), CONTACT)
MODEL = ModelInfo(Manifest("model", "main", {"config.json": "00"}), 6, 100, 100, frozenset(), Sampling())
LOAD = SpanLoad(holder("a", 0, 6).span, seconds_per_block=0.01)
RECORD = PeerRecord(CONTACT, 1, MODEL.manifest.digest, "0.1.0", 120.0, (LOAD,))
SIGNED = SignedRecord(b"payload", b"signature", 1.0)
MESSAGES = [
    messages.Generate("s", Options(5, 0.5, stop=("é",)), [1, 2], [ChatMessage("user", "你好")], [3]),
    messages.OpenLeg(
        "l", "s", "m", Blocks(0, 3), [1], 9, "", Sampling(), messages.NextLeg("n", "x", CONTACT)
    ),
    messages.Step("l", 0, [1, 2], (0,), 1, Tensor("float32", (1, 2), bytes(8))),
    messages.Hello(SIGNED, [1, 2]),
    messages.Welcome(SIGNED, [1], {"a": 1}, messages.Rumour(SIGNED)),
    messages.SwarmInfo(MODEL.manifest, [CONTACT]),
    messages.View([RECORD]),
    messages.LegFailed("busy", "no room"),
    events.Done("stop", "text", 1, 2, [ClosedLeg("a", True)]),
]
SETTINGS = [
    'model = "org/name"\r\nblocks = "0:15"\r\n',
    'listen = "[::1]:7433"\nannounce = "192.0.2.7:7433"',
    'memory = "1.5GiB"\nattn-cache-size = 314572800',
    "state_dir = '~/state'\nnew_swarm = true",
    'max_length = 0x1000\nthreads = 2\nengine = "native"',
    f'join = ["{INVITE.encode()}"]',
]


class Target(NamedTuple):
    parse: Callable[[bytes], object]
    error: type[Exception]
    samples: list[bytes]


def read_connection(data):
    for index, frame in enumerate(FrameReader().feed(data)):
        if index == 0:
            Greeting().check(frame)
        elif frame.kind == Kind.MESSAGE:
            decode_message(frame.payload)


def read_record(payload):
    return peer_status(
        check_record(SignedRecord(payload, b""), {MODEL.manifest.digest: MODEL}, lambda *_: True)
    )


def read_invite_body(body):
    """With a true checksum, so that damage reaches the decoder."""
    word = base64.b32encode(body + zlib.crc32(body).to_bytes(4)).decode().rstrip("=")
    return parse_invite(f"peerd1_{word}")


_payloads = [encode_message(message) for message in MESSAGES]
_streams = [Greeting().frame().encode() + Frame(Kind.MESSAGE, 1, payload).encode() for payload in _payloads]
TARGETS = {
    "frames": Target(read_connection, Malformed, _streams),
    "messages": Target(decode_message, Malformed, _payloads),
    "records": Target(read_record, BadRecord, [msgspec.msgpack.encode(RECORD)]),
    "invites": Target(
        lambda data: parse_invite(data.decode(errors="surrogateescape")),
        InvalidRequest,
        [INVITE.encode().encode()],
    ),
    "invite bodies": Target(read_invite_body, InvalidRequest, [msgspec.msgpack.encode(INVITE)]),
    "configs": Target(
        lambda data: parse_config(data, Path("peerd.toml")),
        SetupError,
        [*(text.encode() for text in SETTINGS), SETTINGS[0].encode("utf-16")],
    ),
}
