"""Finds peers through the library's Kademlia, over connections that no pipe shares.

Left alone, the library answers `find_providers` from its local store, with duplicates, and waits 20 s for
each frozen peer. It drops newcomers once a key has 20 providers, serves 12 callers at once, and fails every
answer that names a peer whose address has expired. Here the 20 newest offers stay, so in a larger swarm one
round lists a sample.
"""

import contextlib
import hashlib
import math
import time
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any, cast

import msgspec
import trio
from libp2p.crypto.keys import PrivateKey
from libp2p.kad_dht.common import BUCKET_SIZE, MAX_DHT_MESSAGE_SIZE, PROTOCOL_ID
from libp2p.kad_dht.kad_dht import DHTMode, KadDHT
from libp2p.kad_dht.provider_store import ProviderStore
from libp2p.peer.id import ID
from libp2p.peer.peerinfo import PeerInfo
from libp2p.peer.peerstore import PERMANENT_ADDR_TTL, PeerStore
from libp2p.utils.varint import read_varint_prefixed_bytes_limited
from multiaddr import Multiaddr

from peerd.network.p2p import dialer
from peerd.network.p2p.keys import Identity
from peerd.network.p2p.multiaddrs import from_multiaddrs, to_multiaddrs
from peerd.network.p2p.pipe import SecuredPipe
from peerd.network.p2p.pool import Pool
from peerd.network.transport import PipeBroken
from peerd.protocol import limits
from peerd.protocol.membership.contact import Address, Contact

_LOOKUP_SECONDS = 10.0
_EXCHANGE_SECONDS = 6.0
# Offers are renewed every five minutes or so. The library would keep a dead peer's for two days.
_OFFER_SECONDS = 600.0
_ACQUAINTANCES = 64


class _Query:
    """A stream as Kademlia wants it. It outlives `close`, so that one round dials each peer once."""

    metric_send_channel = None

    def __init__(self, connection: SecuredPipe, silence_seconds: float) -> None:
        self.connection = connection
        self.muxed_conn = SimpleNamespace(peer_id=connection.remote_id)
        self._silence_seconds = silence_seconds

    async def read(self, n: int | None = None) -> bytes:
        try:
            with trio.fail_after(self._silence_seconds):
                return await self.connection.read(n)
        except BaseException:
            # The rest of this answer would be taken for the next one.
            self.connection.close()
            raise

    async def write(self, data: bytes) -> None:
        with trio.fail_after(self._silence_seconds):
            await self.connection.send(data)

    async def close(self) -> None:
        """Left to whoever made the connection."""

    async def reset(self) -> None:
        self.connection.close()


class _AddressBook(PeerStore):
    def add_addrs(self, peer_id: ID, addrs: Sequence[Multiaddr], ttl: int = 0) -> None:
        """One expired entry would make every answer that names it raise. The store's size is bounded."""
        super().add_addrs(peer_id, addrs, PERMANENT_ADDR_TTL)

    def peer_ids(self) -> list[ID]:
        """In a small swarm, each lookup would dial every peer that was ever heard of."""
        return []


class _Offers(ProviderStore):
    def add_provider(self, key: bytes, provider: PeerInfo) -> None:
        """When full, forgets the oldest offer. The library would turn newcomers away."""
        offers = self.providers.get(key, {})
        offers.pop(str(provider.peer_id), None)
        if len(offers) >= BUCKET_SIZE:
            del offers[next(iter(offers))]
        super().add_provider(key, provider)

    def forget_old(self) -> None:
        oldest = time.time() - _OFFER_SECONDS
        kept = {
            key: {peer: offer for peer, offer in offers.items() if offer.timestamp > oldest}
            for key, offers in self.providers.items()
        }
        self.providers = {key: offers for key, offers in kept.items() if offers}


class _Host:
    """The part of a libp2p host that Kademlia uses."""

    def __init__(self, identity: Identity, addresses: Callable[[], Iterable[Address]], pool: Pool) -> None:
        self._identity = identity
        self._addresses = addresses
        self._pool = pool
        self._book = _AddressBook()
        self._queries: dict[ID, _Query | None] = {}
        self.acquaintances: dict[ID, tuple[Address, ...]] = {}

    def get_id(self) -> ID:
        return self._identity.id

    def get_private_key(self) -> PrivateKey:
        return self._identity.keys.private_key

    def get_addrs(self) -> list[Multiaddr]:
        return to_multiaddrs(self._addresses())

    def get_peerstore(self) -> PeerStore:
        return self._book

    def get_connected_peers(self) -> list[ID]:
        """Where a lookup starts when the routing table is nearly empty."""
        return list(self.acquaintances)

    def set_stream_handler(self, protocol: str, handler: Callable[..., object]) -> None:
        """`Discovery.answer` calls the handler itself."""

    async def new_stream(self, peer: ID, protocols: Sequence[str]) -> _Query:
        if PROTOCOL_ID in protocols and peer not in self._queries:
            self._queries[peer] = None  # A frozen peer costs a round one wait, not one for each query.
            known = from_multiaddrs(self._book.addrs(peer)) if self._book.has_peer(peer) else ()
            addresses = tuple(dict.fromkeys(self.acquaintances.get(peer, ()) + known))
            connection = await dialer.dial(self._pool, Contact(str(peer), addresses), PROTOCOL_ID)
            self._queries[peer] = _Query(connection, limits.DIAL_SECONDS)
        query = self._queries.get(peer)
        if query is None or PROTOCOL_ID not in protocols:
            raise PipeBroken(f"peer {peer} cannot be asked")
        return query

    def hang_up(self) -> None:
        for query in filter(None, self._queries.values()):
            query.connection.close()
        self._queries.clear()


class Discovery:
    protocol: str = PROTOCOL_ID

    def __init__(self, identity: Identity, addresses: Callable[[], Iterable[Address]], pool: Pool) -> None:
        self._host = _Host(identity, addresses, pool)
        # Members hold the swarm's key, so many on one subnet are a cluster and not an attack.
        self._dht = KadDHT(cast(Any, self._host), DHTMode.SERVER, max_peers_per_subnet=0)
        self._dht._inbound_limiter.total_tokens = math.inf  # The pool already bounds connections.
        self._offers = self._dht.provider_store = _Offers(cast(Any, self._host), self._dht.peer_routing)
        self._newly_met: set[ID] = set()
        self._one_round = trio.Lock()

    def meet(self, contact: Contact) -> None:
        """Notes a peer that this one has a pipe with. Clients have no addresses, and stay out."""
        peer = ID.from_base58(contact.peer)
        if not contact.addresses or peer == self._host.get_id():
            return
        acquaintances = self._host.acquaintances
        acquaintances.pop(peer, None)
        acquaintances[peer] = contact.addresses
        self._newly_met.add(peer)
        if len(acquaintances) > _ACQUAINTANCES:
            oldest = next(iter(acquaintances))
            del acquaintances[oldest]
            self._newly_met.discard(oldest)

    async def answer(self, connection: SecuredPipe) -> None:
        with contextlib.closing(connection):
            with trio.move_on_after(_LOOKUP_SECONDS + _EXCHANGE_SECONDS):
                await self._dht.handle_stream(cast(Any, _Query(connection, math.inf)))
            # The library tries this before it has read the caller's addresses, so it misses a first call.
            await self._dht.add_peer(connection.remote_id)

    async def discover(self, topic: str) -> list[Contact]:
        key = b"\x12\x20" + hashlib.sha256(topic.encode()).digest()  # A multihash, as Kademlia's keys are.
        async with self._one_round:
            self._offers.forget_old()
            self._offers.add_provider(key, PeerInfo(self._host.get_id(), self._host.get_addrs()))
            found: list[PeerInfo] = []
            try:
                closest = await self._look_up(key)
                with trio.move_on_after(_EXCHANGE_SECONDS):
                    async with trio.open_nursery() as nursery:
                        for peer in closest:
                            nursery.start_soon(self._exchange, peer, key, found)
            finally:
                self._host.hang_up()
        return self._contacts(found + self._offers.get_providers(key))

    async def _look_up(self, key: bytes) -> set[ID]:
        table = self._dht.routing_table
        while self._newly_met:
            peer = self._newly_met.pop()
            await table.add_peer(PeerInfo(peer, to_multiaddrs(self._host.acquaintances[peer])))
        closest: list[ID] = []
        with trio.move_on_after(_LOOKUP_SECONDS):
            closest = await self._dht.peer_routing.find_closest_peers_network(key)
        # The lookup's answer counts peers that it found dead. The table has dropped those.
        return {*closest, *table.find_local_closest_peers(key)} - {self._host.get_id()}

    async def _exchange(self, peer: ID, key: bytes, found: list[PeerInfo]) -> None:
        """`provide` and `find_providers` in one visit. The latter would answer from the local store."""
        providers, _ = await self._offers._get_providers_from_peer_with_closers(peer, key)
        found += providers
        if await self._offers._send_add_provider(peer, key):
            # With the receipt read, the offer is known to be stored when the round ends.
            with contextlib.suppress(Exception):
                query = await self._host.new_stream(peer, [PROTOCOL_ID])
                await read_varint_prefixed_bytes_limited(cast(Any, query), MAX_DHT_MESSAGE_SIZE)

    def _contacts(self, providers: Iterable[PeerInfo]) -> list[Contact]:
        contacts = []
        for peer, provider in {provider.peer_id: provider for provider in providers}.items():
            # Copies of an offer may differ. The newest record that the peer signed settles it.
            signed = self._host.get_peerstore().get_peer_record(peer)
            addresses = from_multiaddrs(signed.record().addrs if signed else provider.addrs)
            if addresses and peer != self._host.get_id():
                with contextlib.suppress(msgspec.ValidationError):
                    contacts.append(msgspec.convert((str(peer), msgspec.to_builtins(addresses)), Contact))
        return contacts
