"""What is said on a LAN. A changed format takes a new tag, since unknown ones are ignored."""

import hashlib
from typing import Literal, TypeVar

import msgspec
from nacl.exceptions import CryptoError
from nacl.secret import SecretBox

from peerd.protocol.errors import DECODE_ERRORS

Content = TypeVar("Content")
Purpose = Literal[b"presence", b"invite", b"receipt"]


class Presence(msgspec.Struct, frozen=True, tag="presence/1"):
    """A member is here."""

    contact: bytes  # sealed with the swarm's key


class Knock(msgspec.Struct, frozen=True, tag="knock/1"):
    """A new machine waits. Each knock takes one answer."""

    label: str
    message: bytes  # of SPAKE2
    refused: bytes = b""  # the message of the last answer, whose code was wrong


class Answer(msgspec.Struct, frozen=True, tag="answer/1"):
    to: bytes  # the knock's message
    message: bytes
    invite: bytes  # sealed with the key that both messages and the code give


class Receipt(msgspec.Struct, frozen=True, tag="receipt/1"):
    to: bytes  # the answer's message
    name: bytes  # sealed with the same


Notice = Presence | Knock | Answer | Receipt
_DECODER = msgspec.msgpack.Decoder(Notice)


def encode_notice(notice: Notice) -> bytes:
    return msgspec.msgpack.encode(notice)


def decode_notice(data: bytes) -> Notice | None:
    try:
        notice: Notice = _DECODER.decode(data)
    except DECODE_ERRORS:
        return None
    return notice


def seal(content: object, key: bytes, purpose: Purpose) -> bytes:
    return bytes(_box(key, purpose).encrypt(msgspec.msgpack.encode(content)))


def unseal(sealed: bytes, key: bytes, purpose: Purpose, expected: type[Content]) -> Content | None:
    try:
        return msgspec.msgpack.decode(_box(key, purpose).decrypt(sealed), type=expected)
    except (CryptoError, *DECODE_ERRORS):
        return None


def _box(key: bytes, purpose: Purpose) -> SecretBox:
    return SecretBox(hashlib.blake2b(purpose, key=key, person=b"peerd lan", digest_size=32).digest())
