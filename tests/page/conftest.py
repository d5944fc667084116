"""Every test runs at a desktop's size and a phone's, in Chromium unless BROWSER_NAME names another."""

import os
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from bench.browser import PROGRAMS, open_browser
from bench.swarm import local_swarm
from tests.page.viewer import ENTRY_LIMIT, HTTP, Viewer, save_reciter, save_singer
from tests.product.harness import PATIENCE_SECONDS, is_idle, launch_rigged, rig, wait_until

SIZES = {"desktop": {"width": 1280, "height": 800}, "phone": {"width": 390, "height": 720}}


@pytest.fixture(scope="module")
def browser():
    name = os.environ.get("BROWSER_NAME", "chromium")
    if not PROGRAMS[name]:
        (pytest.fail if "BROWSER_NAME" in os.environ else pytest.skip)(f"{name} is not installed")
    with open_browser(name) as browser:
        yield browser


@pytest.fixture(params=list(SIZES))
def viewer(request, browser):
    context = browser.new_context(viewport=SIZES[request.param])
    context.set_default_timeout(PATIENCE_SECONDS * 1000)
    expect.set_options(timeout=PATIENCE_SECONDS * 1000)
    viewer = Viewer(context.new_page(), faults=[])
    yield viewer
    context.close()
    assert viewer.faults == []


@pytest.fixture(scope="module")
def singer(tmp_path_factory):
    return save_singer(tmp_path_factory.mktemp("models") / "singer")


@pytest.fixture
def swarm(singer):
    with local_swarm(singer) as swarm:
        yield swarm


@pytest.fixture(scope="module")
def lasting_peers(singer):
    """The tail has room for one session of the entry's limit and little more."""
    reciter = save_reciter(singer.with_name("reciter"))
    with local_swarm(singer) as swarm:
        head = launch_rigged(swarm, "0:3", "--name", "attic").wait_ready()
        tail = launch_rigged(swarm, "3:6", "--name", "den", "--attn-cache-size", "2100KiB")
        entry = launch_rigged(swarm, "none", *HTTP, "--max-length", str(ENTRY_LIMIT))
        other = swarm.launch("0:2", "--new-model", "--threads", "1", model=reciter)
        for peer in (tail, entry, other):
            peer.wait_ready()
        yield SimpleNamespace(entry=entry, head=head, tail=tail)


@pytest.fixture
def peers(lasting_peers, viewer):
    """Shared, and left as found. The viewer has the entry's page open."""
    viewer.open(lasting_peers.entry)
    expect(viewer.page.locator("#model option")).to_have_count(2)
    expect(viewer.verdict).to_contain_text("Ready")
    yield lasting_peers
    for page in viewer.page.context.pages:
        page.goto("about:blank")
    rig(lasting_peers.tail, hold=None, slow=None)
    wait_until(lambda: is_idle(lasting_peers.entry))
