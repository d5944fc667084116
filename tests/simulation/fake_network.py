"""A `Transport` with delays, bandwidth, buffers, partitions and resets, under the production switchboard."""

import hashlib
import math
from collections import Counter, deque

import trio

from peerd.network.transport import OtherKey, PipeBroken
from peerd.protocol import limits
from peerd.protocol.membership.contact import Contact
from peerd.protocol.wire.keyring import Keyring
from tests.simulation.virtual_time import Alarm

KEY = bytes(32)
PACKET_BYTES = 82  # round each write: IP and TCP 52, Noise 18, yamux 12
HANDSHAKE_BYTES = 2000  # an allowance for each side of a dial
SEGMENT_BYTES = 65536  # what reaches the reader at once
BUFFER_BYTES = 2 * 2**20  # unread, before a writer waits


class Internet:
    def __init__(self, random):
        self.random = random
        self.transports = {}
        self.pipes = {}  # as an ordered set
        self.delays = {}  # one way, by peer; a path takes the sum of its two ends
        self.rates = {}  # bytes a second, by peer. All its connections share one queue, as at a router
        self._busy_until = Counter()  # of each peer's uplink
        self.longest_queue = 0  # seconds for which any bytes waited for an uplink
        self.blocked = set()  # of (sender, receiver)
        self.filtered = set()  # peers whose firewall drops every inbound dial
        self.bytes_sent = 0
        self.traffic = Counter()  # bytes in and out by peer, with the overheads above
        self.dials = Counter()  # by the peer that dialled

    def delay(self, sender, receiver):
        return self.delays.get(sender, 0) + self.delays.get(receiver, 0)

    def transmit(self, sender, size):
        """When the last of `size` bytes will have left."""
        start = max(trio.current_time(), self._busy_until[sender])
        self.longest_queue = max(self.longest_queue, start - trio.current_time())
        self._busy_until[sender] = start + size / self.rates.get(sender, math.inf)
        return self._busy_until[sender]

    def partition(self, first, second, *, one_way=False):
        self.blocked |= {(first, second)} if one_way else {(first, second), (second, first)}

    def heal(self):
        """As with TCP, what was sent into a partition arrives late rather than never."""
        self.blocked.clear()
        for pipe in self.pipes:
            pipe.reader.ring_by(trio.current_time())

    def reset(self, first, second):
        for pipe in list(self.pipes):
            if {pipe.local, pipe.remote} == {first, second}:
                pipe.incoming.clear()
                pipe.close()


class FakePipe:
    def __init__(self, internet, local, remote, key):
        self.local, self.remote, self.key = local, remote, key
        self.incoming = deque()  # of (arrival time, bytes or None for the end)
        self.reader, self.writer = Alarm(), Alarm()
        self.unread = 0  # of the bytes that it has sent
        self._unsent = deque()
        self.other = None
        self.closed = self.stranded = False
        self._internet = internet
        internet.pipes[self] = None

    def _post(self, data):
        if self.stranded:
            return
        size = len(data or b"")
        self.unread += size
        arrival = self._internet.transmit(self.local, size + PACKET_BYTES)
        arrival += self._internet.delay(self.local, self.remote)
        self.other.incoming.append((arrival, data))
        self.other.reader.ring_by(arrival)

    async def send(self, data):
        await trio.lowlevel.checkpoint_if_cancelled()
        self.start_sending(data)
        await self.finish_sending()

    def start_sending(self, data):
        if self.closed:
            return False
        self._internet.bytes_sent += len(data)
        for peer in (self.local, self.remote):
            self._internet.traffic[peer] += len(data) + PACKET_BYTES
        cut = self._internet.random.randrange(8 * len(data))  # now and then a frame arrives in two parts
        for part in (data[:cut], data[cut:]):
            self._unsent += (part[at : at + SEGMENT_BYTES] for at in range(0, len(part), SEGMENT_BYTES))
        return self._post_what_fits()

    async def finish_sending(self):
        await trio.lowlevel.checkpoint_if_cancelled()
        while not (self.closed or self._post_what_fits()):
            await self.writer.wait()
        if self.closed:
            raise PipeBroken("the connection was reset")

    def _post_what_fits(self):
        while self._unsent and (self.unread < BUFFER_BYTES or self.other.closed):
            self._post(self._unsent.popleft())
        return not self._unsent

    async def receive(self):
        await trio.lowlevel.checkpoint_if_cancelled()
        while not self.closed:
            if not self.incoming or (self.remote, self.local) in self._internet.blocked:
                await self.reader.wait()
            elif self.incoming[0][0] > trio.current_time():
                await self.reader.wait(self.incoming[0][0])
            elif data := self.incoming.popleft()[1]:
                self.other.unread -= len(data)
                self.other.writer.ring_by(trio.current_time())
                return data
            else:
                break
        raise PipeBroken("the connection was closed")

    def close(self):
        if not self.closed:
            self.closed = True
            del self._internet.pipes[self]
            self._post(None)
            for alarm in (self.reader, self.writer, self.other.writer):
                alarm.ring_by(trio.current_time())


class FakeTransport:
    def __init__(self, internet, peer, keyring=None):
        self.peer = peer
        self.keyring = keyring or Keyring(KEY)
        self.frozen = False
        self.unplugged = False
        self.topics = set()
        self.addresses = self.refusals = ()
        self._internet = internet
        self._arrivals, self._backlog = trio.open_memory_channel(limits.CONNECTIONS)
        internet.transports[peer] = self

    def unplug(self):
        """What the system does for a process that has died."""
        self.unplugged = True
        for pipe in list(self._internet.pipes):
            if pipe.local == self.peer:
                pipe.close()

    def move(self, *addresses):
        """Nobody is told: what is sent on the old connections just never arrives."""
        self.addresses = addresses
        for pipe in self._internet.pipes:
            pipe.stranded |= self.peer in (pipe.local, pipe.remote)

    def _drops_dials_to(self, contact):
        moved = contact.addresses and not set(contact.addresses) & set(self.addresses)
        return self.frozen or moved or self.peer in self._internet.filtered

    async def dial(self, contact, key=KEY):
        internet, paths = self._internet, {(self.peer, contact.peer), (contact.peer, self.peer)}
        internet.dials[self.peer] += 1
        internet.traffic[self.peer] += 2 * PACKET_BYTES
        await trio.sleep(2 * internet.delay(self.peer, contact.peer))
        for _ in range(3):
            target = internet.transports.get(contact.peer)
            if not (paths & internet.blocked or (target and target._drops_dials_to(contact))):
                break
            await trio.sleep(limits.DIAL_SECONDS / 3)
        else:
            raise PipeBroken("no answer")
        if self.unplugged or target is None or target.unplugged:
            raise PipeBroken("nothing listens there")
        if key not in target.keyring.keys.known:
            raise OtherKey("it does not share this swarm's key")
        near = FakePipe(internet, self.peer, contact.peer, key)
        far = FakePipe(internet, contact.peer, self.peer, key)
        near.other, far.other = far, near
        internet.traffic.update({self.peer: HANDSHAKE_BYTES, contact.peer: HANDSHAKE_BYTES})
        target._arrivals.send_nowait(far)
        return near

    async def accept(self):
        return await self._backlog.receive()

    def sign(self, data):
        return hashlib.sha256(self.peer.encode() + data).digest()

    def verify(self, peer, data, signature):
        return signature == hashlib.sha256(peer.encode() + data).digest()

    async def discover(self, topic):
        """Finds up to 20 who offered the topic, provided that this peer is connected to someone."""
        await trio.sleep(0.5)
        if not any(pipe.local == self.peer for pipe in self._internet.pipes):
            return []
        self.topics.add(topic)
        transports = self._internet.transports.values()
        found = [other for other in transports if topic in other.topics and other is not self]
        return [Contact(other.peer, other.addresses) for other in found[-20:]]
