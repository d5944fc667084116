"""An invite: one shell-safe word that holds the swarm's key and a few peers to dial."""

import base64
import re
import zlib
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec

from peerd.protocol import limits
from peerd.protocol.errors import DECODE_ERRORS, InvalidRequest, SwarmError
from peerd.protocol.membership.contact import Contact
from peerd.protocol.membership.keys import OUTDATED
from peerd.protocol.membership.records import PeerRecord, entries_among

FORMAT = 1
_SHAPE = re.compile(r"peerd([1-9][0-9]{0,3})_([a-z2-7]{8,16384})")
# What terminals, mail and chat programs put in and around a pasted word.
_STRAY = re.compile(r"""[\s"'`<>\u2018\u2019\u201c\u201d\u200b\ufeff]""")
_MEMBERS_ADDRESSES = 2
_WAY_OUT = "Copy it again from the `ready` line of a peer, or run `swarmctl invite` on that machine."


class Invite(msgspec.Struct, frozen=True, array_like=True):
    key: Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
    contact: Contact  # the issuer's
    # The first release skips what follows the fields that it knows.
    others: Annotated[tuple[Contact, ...], msgspec.Meta(max_length=limits.ENTRIES_OFFERED)] = ()

    def __repr__(self) -> str:
        return f"Invite(contact={self.contact!r})"  # the key stays out of logs and tracebacks

    @property
    def is_loopback(self) -> bool:
        return all(contact.is_loopback for contact in (self.contact, *self.others))

    def encode(self) -> str:
        body = msgspec.msgpack.encode(self)
        word = base64.b32encode(body + _checksum(body)).decode().rstrip("=").lower()
        return f"peerd{FORMAT}_{word}"


def issue_invite(key: bytes, own: Contact, live: Sequence[PeerRecord]) -> Invite:
    """Prefers members that would outlive the issuer: those on other machines, and those that hold blocks."""
    hosts = {address.host for address in own.addresses}

    def rank(record: PeerRecord) -> tuple[bool, bool, str]:
        return all(each.host in hosts for each in record.contact.addresses), not record.spans, record.peer

    invite = Invite(key, own)
    for member in entries_among(sorted(live, key=rank)):
        usable = [each for each in member.addresses if not each.is_loopback or own.is_loopback]
        if usable and member.peer != own.peer and len(invite.others) < limits.INVITE_MEMBERS:
            longer = Invite(key, own, (*invite.others, Contact(member.peer, (*usable[:_MEMBERS_ADDRESSES],))))
            if not invite.others or len(longer.encode()) <= limits.INVITE_CHARACTERS:
                invite = longer
    return invite


def contacts_in(invites: Sequence[Invite]) -> list[Contact]:
    """Each peer once, the issuers first."""
    found: dict[str, Contact] = {}
    for contact in (*(each.contact for each in invites), *(c for each in invites for c in each.others)):
        earlier = found.get(contact.peer, contact).addresses
        addresses = tuple(dict.fromkeys((*earlier, *contact.addresses)))
        found[contact.peer] = Contact(contact.peer, addresses[: limits.ADDRESSES_PER_PEER])
    return list(found.values())


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(4)


def parse_invite(text: str) -> Invite:
    """Messages never repeat the text, because a mistyped invite still gives away the key."""
    if not isinstance(text, str):
        raise InvalidRequest(f"an invite is text, not {type(text).__name__}. {_WAY_OUT}")
    word = _STRAY.sub("", text).lower().removeprefix("ready")
    if not word.startswith("peerd"):
        raise InvalidRequest(f"that is not an invite, which starts with `peerd{FORMAT}_`. {_WAY_OUT}")
    damaged = InvalidRequest(f"the invite is mistyped or cut short. {_WAY_OUT}")
    shape = _SHAPE.fullmatch(word)
    if shape is None:
        raise damaged
    if int(shape[1]) > FORMAT:
        raise InvalidRequest(f"the invite has format {shape[1]}, from a newer peerd; upgrade this one")
    try:
        data = base64.b32decode(shape[2] + "=" * (-len(shape[2]) % 8), casefold=True)
        invite = msgspec.msgpack.decode(data[:-4], type=Invite)
    except (ValueError, *DECODE_ERRORS):
        raise damaged from None
    if data[-4:] != _checksum(data[:-4]) or not invite.contact.addresses:
        raise damaged
    return invite


def parse_invites(texts: Sequence[Any]) -> list[Invite]:
    invites = [parse_invite(text) for text in texts]
    if not invites:
        raise InvalidRequest(f"no invite was given. {_WAY_OUT}")
    if any(invite.key != invites[0].key for invite in invites):
        raise InvalidRequest("the invites belong to different swarms; give those of one only")
    return invites


def most_telling(failures: Sequence[SwarmError]) -> SwarmError:
    """A member that refuses the key says more than an issuer that is away."""
    return next((failure for failure in failures if "swarm's key" in failure.message), failures[0])


def explain_unreachable(invite: Invite, reason: str) -> str:
    if reason == OUTDATED:
        return f"{reason}."
    others = ", or any other that it names" if invite.others else ""
    message = f"cannot reach the peer that issued the invite{others}: {reason.rstrip('.')}."
    if "swarm's key" in reason:
        return f"{message} Get a present invite with `swarmctl invite` on a peer's machine."
    message += " Start that peer, or run `swarmctl invite` on the machine of one that runs."
    if invite.is_loopback:
        message += (
            " If the issuer is on another machine: its invite holds only a loopback address, so"
            f" restart it with `--listen 0.0.0.0:{invite.contact.addresses[0].port}`"
            " and use the new invite."
        )
    return message
