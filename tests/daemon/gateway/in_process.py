"""A peer with a gateway in this process, so that a test can shorten its limits and watch its calls."""

from contextlib import contextmanager
from types import SimpleNamespace

from anyio.from_thread import start_blocking_portal

from peerd.daemon import run_peer
from tests.daemon.gateway.calling import plain_client

LOCAL = {"listen": "127.0.0.1:0", "http": "127.0.0.1:0", "threads": 1, "blocks": "0:6"}


@contextmanager
def gateway(model, state_dir, **options):
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(run_peer(model, state_dir=state_dir, **LOCAL | options)) as peer,
        plain_client(peer.url) as http,
    ):
        yield SimpleNamespace(url=peer.url, http=http, state_dir=state_dir)
