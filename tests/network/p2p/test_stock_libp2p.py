import msgspec
import trio
from libp2p import new_host
from libp2p.peer.id import ID
from libp2p.peer.peerinfo import PeerInfo
from libp2p.utils.varint import encode_varint_prefixed

from peerd.network.p2p.multiaddrs import to_multiaddrs
from peerd.network.p2p.node import PIPE_PROTOCOL
from peerd.protocol.membership.contact import Contact
from tests.network.p2p.helpers import KEY, receive, server


async def test_a_stock_libp2p_host_opens_a_pipe():
    host = new_host(psk=KEY.hex())
    async with server() as listening, host.run([]):
        with trio.fail_after(20):
            peer = ID.from_base58(listening.peer)
            await host.connect(PeerInfo(peer, to_multiaddrs(listening.addresses)))
            stream = await host.new_stream(peer, [PIPE_PROTOCOL])
            await stream.write(encode_varint_prefixed(msgspec.msgpack.encode(Contact("stock"))) + b"hello")
            pipe = await listening.accept()
            assert (pipe.remote, await receive(pipe, 5)) == (str(host.get_id()), b"hello")
            await pipe.send(b"!")
            assert await stream.read(1) == b"!"
        await host.close()
