"""Removes peers, and passes the swarm's new key from neighbour to neighbour.

The network keeps links only with members, so whoever is at the end of one may be told and believed.
"""

import secrets
from collections.abc import Awaitable, Callable, Mapping

import trio

from peerd.actors.dht.members import Members
from peerd.actors.world import World
from peerd.protocol import limits, version
from peerd.protocol.errors import Internal, InvalidRequest, SetupError
from peerd.protocol.membership.contact import Contact
from peerd.protocol.membership.keys import REMOVED, Keys, Removal, listed
from peerd.protocol.membership.naming import find_peer
from peerd.protocol.wire.links import Link, Mailbox
from peerd.protocol.wire.messages import KEYS_SERVICE, ShareKeys

# Keeps keys for the next start, or raises `SetupError`.
Store = Callable[[Keys], Awaitable[None]]

_LOOK_SECONDS = 0.05
_AGAIN_SECONDS = 0.5
_ANSWER_SECONDS = 30.0
_WAY_BACK = "To return, start it with --join and a new invite, which `swarmctl invite` prints on a member."
_WAS_REMOVED = f"this peer was removed from its swarm with `swarmctl remove`. {_WAY_BACK}"
_WAS_AWAY = f"the swarm removed a peer and changed its key while this one was away. {_WAY_BACK}"


class KeySharing:
    def __init__(self, world: World, members: Members, store: Store | None) -> None:
        self._world = world
        self._members = members
        self._store = store
        self._keyring = world.network.keyring
        self._changing = trio.Lock()
        self._offering: dict[str, bytes] = {}  # our mark, by neighbour
        self._shut_out: str | None = None
        self._is_out = trio.Event()
        self._objected_at: float | None = None
        self._warned = False
        self._unsaved = b""  # the mark of a key that could not be stored

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        with self._world.network.serve(KEYS_SERVICE, self._accept), self._keyring.watched(self._follow_keys):
            async with trio.open_nursery() as self._nursery:
                self._members.directory.expel(self._keyring.keys.removed)
                task_status.started()
                await trio.sleep_forever()

    async def stop_when_shut_out(self, task_status: trio.TaskStatus[None]) -> None:
        task_status.started()
        await self._is_out.wait()
        raise SetupError(self._shut_out)

    def heed_objection(self, *, tried_all: bool = False) -> None:
        """A lone peer that changed the key while cut off must not stop all the others when it is back."""
        if (objection := self._keyring.objection) is None:
            self._objected_at = None
            return
        now = trio.current_time()
        if self._objected_at is None:
            self._objected_at = now
        if objection == REMOVED:
            self._shut_out = _WAS_REMOVED
        elif tried_all or now >= self._objected_at + limits.DIAL_SECONDS:
            self._keyring.objection = None
            if not self._members.directory.live:
                self._shut_out = _WAS_AWAY
            elif not self._warned:
                self._warned = True
                self._world.log.warning(f"some peers say that {_WAS_AWAY}")
        if self._shut_out:
            self._is_out.set()

    def offer(self) -> None:
        """To each neighbour whose record shows another key. Both then have the newer."""
        mark, directory = self._keyring.keys.mark, self._members.directory
        for peer in self._members.neighbours.peers:
            if peer in directory and self._offering.get(peer) != mark:
                record = directory.record(peer)
                if record.key_mark != mark and record.wire >= version.KEYS_WIRE:
                    self._offering[peer] = mark
                    self._nursery.start_soon(self._offer, record.contact, mark)

    async def remove(self, asked: str, remembered: Mapping[str, str | None]) -> Removal:
        """`remembered` are the names of peers from earlier, by id. Returns once the others have the key."""
        own, directory = self._world.network.peer, self._members.directory
        async with self._changing:
            keys = self._keyring.keys
            names = {peer: name for peer, name in remembered.items() if peer not in keys.removed}
            names |= {record.peer: record.name for record in (*directory.gone, *self._members.live)}
            peer = find_peer(asked, names)
            staying = [record for record in directory.present if record.peer != peer]
            if peer == own:
                raise InvalidRequest(
                    "a peer cannot remove itself, since it would know the new key. Run this on another "
                    "member, or just leave with `swarmctl drain`."
                )
            if older := {r.peer: r.name for r in staying if r.wire < version.KEYS_WIRE}:
                raise InvalidRequest(
                    f"nothing was changed, since {listed(older)} cannot take a new key. "
                    "Upgrade or stop peerd there first."
                )
            try:
                await self._adopt(
                    keys.changed(secrets.token_bytes(32), own, [peer], [r.peer for r in staying])
                )
            except SetupError as error:
                raise Internal(f"nothing was changed: {error}") from None
        with trio.move_on_after(limits.KEY_SECONDS):
            while self._awaited():  # noqa: ASYNC110
                await trio.sleep(_LOOK_SECONDS)
        keys, awaited = self._keyring.keys, self._awaited()
        return Removal(
            peer,
            names[peer],
            informed={each: names.get(each) for each in sorted(keys.heirs - awaited)},
            awaited={each: names.get(each) for each in sorted(awaited)},
            away={each: name for each, name in names.items() if each not in keys.heirs | keys.removed},
        )

    def _awaited(self) -> frozenset[str]:
        keys, directory = self._keyring.keys, self._members.directory
        have = {record.peer for record in (*directory.live, *directory.gone) if record.key_mark == keys.mark}
        return keys.heirs - have - {self._world.network.peer}

    def _follow_keys(self) -> None:
        members = self._members
        for peer in members.directory.expel(self._keyring.keys.removed):
            members.own.round_trips.pop(peer, None)
            self._world.log.warning("peer removed", remote=peer)
        members.tell_own()

    def _accept(self, link: Link) -> Mailbox | None:
        if len(self._nursery.child_tasks) >= limits.CONNECTIONS or self._nursery.cancel_scope.cancel_called:
            return None
        mailbox = Mailbox()
        self._nursery.start_soon(self._answer, link, mailbox)
        return mailbox

    async def _answer(self, link: Link, mailbox: Mailbox) -> None:
        if await self._hear(mailbox):
            link.send(ShareKeys(self._keyring.keys.history))
            with trio.move_on_after(_ANSWER_SECONDS):
                await mailbox.receive()  # its closing; ours would void the answer
        link.close()

    async def _offer(self, contact: Contact, mark: bytes) -> None:
        mailbox = Mailbox()
        link = self._world.network.open(contact, KEYS_SERVICE, mailbox)
        try:
            link.send(ShareKeys(self._keyring.keys.history))
            await self._hear(mailbox)
        finally:
            link.close()
        await trio.sleep(_AGAIN_SECONDS)
        if self._offering.get(contact.peer) == mark:
            del self._offering[contact.peer]

    async def _hear(self, mailbox: Mailbox) -> bool:
        message = None
        with trio.move_on_after(_ANSWER_SECONDS):
            _, message = await mailbox.receive()
        async with self._changing:
            # A letter behind it is the link's loss: its sender may have been removed in the meantime.
            if not isinstance(message, ShareKeys) or len(mailbox):
                return False
            own, keys = self._world.network.peer, self._keyring.keys.merged(message.history)
            if keys.wants_renewal_by(own):
                keys = keys.changed(secrets.token_bytes(32), own, [], keys.heirs)
            try:
                if keys is not self._keyring.keys:
                    await self._adopt(keys)
            except SetupError as error:
                if self._unsaved != keys.mark:  # the neighbours keep offering it
                    self._unsaved = keys.mark
                    self._world.log.error("cannot take the swarm's new key", reason=str(error))
        return True

    async def _adopt(self, keys: Keys) -> None:
        """Stored first, or a restart could bring back a key that a removed peer knows."""
        if self._store is not None:
            await self._store(keys)
        if keys.key != self._keyring.key:
            self._world.log.info("the swarm's key has changed; `swarmctl invite` prints the new invite")
        self._keyring.replace(keys)
