"""The lasting links that carry news. Their heartbeats are also how a silent peer is noticed."""

from collections.abc import Sequence

from peerd.protocol.membership.records import PeerRecord, Rumour, SignedRecord
from peerd.protocol.wire.links import Link, Mailbox, Network
from peerd.protocol.wire.messages import DHT_SERVICE, BecomeNeighbours, News


class Neighbours:
    def __init__(self, network: Network, mailbox: Mailbox) -> None:
        self._network = network
        self._mailbox = mailbox
        self._links: dict[Link, None] = {}  # oldest first
        self._chosen: dict[str, Link] = {}  # those that this peer opened

    @property
    def peers(self) -> list[str]:
        return list(dict.fromkeys(link.remote for link in self._links))

    def keep(self, wanted: Sequence[PeerRecord], own: SignedRecord) -> list[PeerRecord]:
        """Opens and closes this peer's own links to match, and returns the peers that are new to it."""
        added = [record for record in wanted if record.peer not in self._chosen]
        for record in added:
            link = self._chosen[record.peer] = self._network.open(record.contact, DHT_SERVICE, self._mailbox)
            link.send(BecomeNeighbours(own))
            self.add(link)
        peers = {record.peer for record in wanted}
        for link in [link for peer, link in self._chosen.items() if peer not in peers]:
            link.close()
            self.remove(link)
        return added

    def add(self, link: Link) -> None:
        self._links[link] = None

    def is_chosen(self, link: Link) -> bool:
        return self._chosen.get(link.remote) is link

    def remove(self, link: Link) -> bool:
        if link not in self._links:
            return False
        del self._links[link]
        if self.is_chosen(link):
            del self._chosen[link.remote]
        return True

    def tell(self, rumours: list[Rumour], *, but: str | None = None) -> None:
        newest = {link.remote: link for link in self._links if link.remote != but}
        for link in newest.values():
            link.send(News(rumours))
