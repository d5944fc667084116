"""Reaches a peer at whichever of its addresses answers first, or says what went wrong at each.

The library's host waits 250 ms to connect, tries one address, and bans a peer after a failure.
"""

import errno
import socket
from typing import Any

import trio
from libp2p.peer.id import ID
from libp2p.security.noise.exceptions import PeerIDMismatchesPubkey

from peerd.network.p2p.buffered import WrongKey
from peerd.network.p2p.handshake import HANDSHAKE_SECONDS, Secured
from peerd.network.p2p.pipe import SecuredPipe
from peerd.network.p2p.pool import Pool
from peerd.network.p2p.tcp import Wire
from peerd.network.transport import OtherKey, PipeBroken
from peerd.protocol import limits
from peerd.protocol.membership.contact import Address, Contact

# An address has this long to itself before the next is tried as well. A failure ends the wait.
_HEAD_START_SECONDS = 0.05


async def dial(pool: Pool, contact: Contact, protocol: str, key: bytes | None = None) -> SecuredPipe:
    await trio.lowlevel.checkpoint()
    try:
        expected = ID.from_base58(contact.peer)
    except ValueError:
        raise PipeBroken(f"{contact.peer!r} is not a peer's id") from None
    if not contact.addresses:
        raise PipeBroken(f"no address is known for peer {contact.peer}")
    race = _Race(pool, expected, key or pool.credentials.keyring.key, protocol)
    address, secured = await race.run(contact.addresses)
    # Only the winner goes on, so the other side sees one pipe however many addresses answered.
    try:
        connection = pool.start(secured)
        with trio.fail_after(HANDSHAKE_SECONDS):
            await connection.open_stream(protocol)
    except BaseException as error:
        pool.drop(secured.wire)
        if isinstance(error, Exception):
            raise PipeBroken(_explain(error, address, secured.wire)) from error
        raise
    pool.establish(secured.wire)
    return connection


class _Race:
    def __init__(self, pool: Pool, expected: ID, key: bytes, protocol: str) -> None:
        self._pool = pool
        self._expected = expected
        self._key = key
        self._protocol = protocol
        self._met_other_key = False
        self._scope = trio.CancelScope()
        self._winner: tuple[Address, Secured] | None = None
        self._failures: dict[Address, list[str]] = {}

    async def run(self, addresses: tuple[Address, ...]) -> tuple[Address, Secured]:
        self._failures = {address: [] for address in addresses}
        try:
            with self._scope:
                async with trio.open_nursery() as nursery:
                    for address in self._failures:
                        failed = trio.Event()
                        nursery.start_soon(self._try_address, address, failed)
                        with trio.move_on_after(_HEAD_START_SECONDS):
                            await failed.wait()
        except BaseException:
            if self._winner:
                self._pool.drop(self._winner[1].wire)
            raise
        if self._winner:
            return self._winner
        # What is on this machine's loopback says nothing about a peer on another.
        telling = [address for address in addresses if not address.is_loopback] or addresses
        reasons = dict.fromkeys(reason for address in telling for reason in self._failures[address])
        raise (OtherKey if self._met_other_key else PipeBroken)("; ".join(reasons))

    async def _try_address(self, address: Address, failed: trio.Event) -> None:
        try:
            with trio.fail_after(limits.DIAL_SECONDS):
                found = await trio.socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
        except (OSError, ValueError, trio.TooSlowError):
            self._failures[address].append(f"cannot find the machine named in {address}")
        else:
            async with trio.open_nursery() as nursery:
                for family, _, _, _, target in found[: limits.ADDRESSES_PER_PEER]:
                    nursery.start_soon(self._try_target, address, family, target)
        failed.set()

    async def _try_target(self, address: Address, family: int, target: tuple[Any, ...]) -> None:
        wire = None
        try:
            wire = self._pool.add(socket.socket(family, socket.SOCK_STREAM))
            with trio.fail_after(HANDSHAKE_SECONDS):
                await wire.connect(target)
                secured = await self._pool.credentials.secure_outbound(
                    wire, self._key, self._expected, self._protocol
                )
            if not self._winner:
                self._winner, wire = (address, secured), None
                self._scope.cancel()
        except Exception as error:  # The library's parsers raise all kinds on bytes that they do not expect.
            self._failures[address].append(_explain(error, address, wire))
            self._met_other_key |= isinstance(error, WrongKey)
        finally:
            if wire:
                self._pool.drop(wire)


def _explain(error: Exception, address: Address, wire: Wire | None) -> str:
    if wire is None:
        return f"cannot dial {address}: {error}"
    if not wire.connected and isinstance(error, trio.TooSlowError | TimeoutError):
        return f"no answer from {address} (a firewall is in the way, or the machine is off or asleep)"
    if wire.fell_silent or isinstance(error, trio.TooSlowError | TimeoutError):
        return f"no answer from {address} (it took the connection, then said nothing)"
    match error:
        case ConnectionRefusedError():
            return f"nothing listens at {address}"
        case WrongKey():
            return f"something answered at {address}, but it does not share this swarm's key"
        case PeerIDMismatchesPubkey():
            return f"another peer is at {address}, not the one expected"
        case EOFError() | ConnectionError() | PipeBroken():
            return f"{address} hung up before the connection was ready; it may be full or stopping"
        case OSError(errno=errno.ENETUNREACH | errno.EADDRNOTAVAIL):
            return f"no route to {address} (this machine is on no network that leads there)"
        case OSError(errno=errno.EHOSTUNREACH | errno.EHOSTDOWN):
            return f"no route to {address} (no machine has that address now, or a firewall rejects the call)"
        case PermissionError():
            return f"a firewall forbids the connection to {address}"
        case OSError():
            return f"cannot reach {address}: {error.strerror}"
        case _:
            return f"{address} does not speak this peer's protocol"
