"""The child process. Its arguments are the socket, the shared memory, the width and the vocabulary."""

import mmap
import os
import select
import socket
import sys
import threading

import numpy as np
from numpy.typing import NDArray

from peerd.engine.llamacpp import messages
from peerd.engine.llamacpp.messages import ALIVE, YOUR_TURN, Message, Shared
from peerd.protocol import limits


class Peer:
    def __init__(self, channel: socket.socket, shared: Shared) -> None:
        self._channel, self.shared = channel, shared
        self._awaited = False

    def receive(self) -> Message:
        if not self._channel.recv(1):
            os._exit(0)
        self._awaited = True
        return self.shared.read()

    def answer(self, message: Message) -> Message:
        self.shared.write(message)
        self._awaited = False
        self._channel.send(YOUR_TURN)
        return self.receive()

    def read(self, offset: int, size: int) -> NDArray[np.uint8]:
        filled = self.answer(messages.Read(offset, size))
        assert isinstance(filled, messages.Filled)
        return self.shared.chunk[: filled.size]

    def follow(self) -> None:
        """Shows that we are not frozen, and leaves with the peer, even in the middle of a call."""
        try:
            while not select.select([sys.stdin], [], [], limits.TICK_SECONDS)[0]:
                if self._awaited:
                    self._channel.send(ALIVE)
        finally:
            os._exit(0)


def serve(peer: Peer) -> None:
    from peerd.engine.llamacpp.inside import gpus
    from peerd.engine.llamacpp.inside.library import LlamaError
    from peerd.engine.llamacpp.inside.span import Span

    request = peer.receive()
    if not isinstance(request, messages.Load):
        peer.answer(messages.Gpus([gpus.describe(*each) for each in gpus.devices().items()]))
        return
    try:
        span = Span(request, peer.shared, peer.read)
    except LlamaError as error:
        peer.answer(messages.Failed(str(error)))
        return
    request = peer.answer(span.loaded)
    while isinstance(request, messages.Request):
        request = peer.answer(span.answer(request))


def main() -> None:
    channel, memory, width, vocabulary = map(int, sys.argv[1:])
    peer = Peer(socket.socket(fileno=channel), Shared(mmap.mmap(memory, 0), width, vocabulary))
    threading.Thread(target=peer.follow, daemon=True).start()
    serve(peer)


if __name__ == "__main__":
    main()
