"""Downloads from a mock Hub that are cut off, damaged, limited or short of disk."""

import os
import resource
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import huggingface_hub
import pytest

from peerd.engine import download, hub_requests
from peerd.engine.checkpoint import open_checkpoint
from peerd.protocol.errors import SetupError
from tests.engine.driving import checkpoint_of, quiet
from tests.engine.mock_hub import NAME
from tests.product.harness import wait_until

FILE = "block-0.safetensors"
PART = 100_000  # of about 300,000 bytes


@pytest.fixture
def fetch(hub, monkeypatch):
    monkeypatch.setattr(hub_requests, "FIRST_PAUSE_SECONDS", 0.001)
    source = checkpoint_of(NAME).source
    return lambda progress=quiet: source.fetch(FILE, progress).read_bytes()


@pytest.fixture
def original(hub_folder):
    return (hub_folder / FILE).read_bytes()


def partials(tmp_path):
    return list(tmp_path.glob("cache/*/blobs/*.incomplete"))


def kept(tmp_path):
    return [path.stat().st_size for path in partials(tmp_path)]


def is_published(tmp_path):
    return bool(list(tmp_path.glob(f"cache/*/snapshots/*/{FILE}")))


def interrupt_part_way(hub, fetch):
    def interrupt(label, done, total):
        if done == PART:
            raise KeyboardInterrupt

    hub.pauses_after = PART
    with pytest.raises(KeyboardInterrupt):
        fetch(interrupt)
    hub.pauses_after = None


def test_an_interrupted_download_goes_on_where_it_stopped(hub, fetch, original, tmp_path):
    interrupt_part_way(hub, fetch)
    assert (kept(tmp_path), is_published(tmp_path)) == ([PART], False)
    assert fetch() == original
    assert (hub.offsets, kept(tmp_path)) == ([0, PART], [])


def test_a_killed_process_leaves_its_download_to_the_next(hub, fetch, original, tmp_path):
    hub.pauses_after = PART
    code = "from peerd.engine.checkpoint import open_checkpoint\n"
    code += f"open_checkpoint({NAME!r}, progress=print).source.fetch({FILE!r}, print)"
    environment = os.environ | hub.environment(tmp_path)
    with subprocess.Popen(
        [sys.executable, "-c", code], env=environment, stdout=subprocess.DEVNULL
    ) as process:
        try:
            wait_until(lambda: kept(tmp_path) == [PART])
        finally:
            process.kill()
    hub.pauses_after = None
    assert (fetch(), hub.offsets) == (original, [0, PART])


def test_cut_connections_are_resumed_for_as_long_as_bytes_arrive(hub, fetch, original):
    hub.spoils = lambda body: body[:20_000]
    assert fetch() == original
    assert hub.offsets == list(range(0, len(original), 20_000))


def test_a_stalled_connection_is_replaced(hub, fetch, original, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.3)
    hub.pauses_after = 2 * PART
    assert fetch() == original
    assert hub.offsets[-1] == 2 * PART


def test_a_download_that_gets_nowhere_is_given_up_and_kept(hub, fetch, tmp_path):
    hub.spoils = lambda body: body[: PART if hub.offsets == [0] else 0]
    with pytest.raises(SetupError, match=f"needs {FILE}.*go on where it stopped"):
        fetch()
    assert hub.offsets == [0] + [PART] * download.FRUITLESS_ATTEMPTS
    assert (kept(tmp_path), is_published(tmp_path)) == ([PART], False)


def test_a_server_that_ignores_ranges_still_gives_the_file(hub, fetch, original):
    interrupt_part_way(hub, fetch)
    hub.honours_ranges = False
    assert (fetch(), hub.offsets) == (original, [0, 0])


def test_a_damaged_partial_file_is_fetched_afresh(hub, fetch, original, tmp_path):
    interrupt_part_way(hub, fetch)
    partials(tmp_path)[0].write_bytes(bytes(PART))
    assert (fetch(), hub.offsets) == (original, [0, PART, 0])


def test_partial_files_of_other_programs_are_removed(hub, fetch, original, tmp_path):
    interrupt_part_way(hub, fetch)
    (partial,) = partials(tmp_path)
    partial.rename(partial.with_suffix(".1a2b3c4d.incomplete"))
    assert (fetch(), kept(tmp_path)) == (original, [])


def test_a_file_damaged_on_the_way_never_enters_the_cache(hub, fetch, tmp_path):
    hub.spoils = lambda body: body[::-1]
    with pytest.raises(SetupError, match=f"{FILE}.*arrived damaged"):
        fetch()
    assert (kept(tmp_path), is_published(tmp_path)) == ([], False)


def test_two_peers_share_one_download_and_both_show_it(hub, fetch, original):
    hub.pauses_after = PART
    seen = [set(), set()]
    with ThreadPoolExecutor() as pool:
        fetches = [pool.submit(fetch, lambda _, done, total, own=own: own.add(done)) for own in seen]
        try:
            wait_until(lambda: all(PART in own for own in seen))
        finally:
            hub.resume.set()
    assert ([each.result() for each in fetches], hub.offsets) == ([original] * 2, [0])


def test_files_are_shared_with_the_hubs_own_client(hub, fetch, original):
    fetch()
    paths = [
        huggingface_hub.hf_hub_download(NAME, file, revision="a" * 40) for file in (FILE, "head.safetensors")
    ]
    source = checkpoint_of(NAME).source
    assert [str(source.fetch(file, quiet)) for file in (FILE, "head.safetensors")] == paths
    assert len(hub.offsets) == 2
    assert not huggingface_hub.scan_cache_dir(huggingface_hub.constants.HF_HUB_CACHE).warnings


def test_a_deleted_blob_is_fetched_again(hub, fetch, original, tmp_path):
    fetch()
    next(tmp_path.glob(f"cache/*/snapshots/*/{FILE}")).resolve().unlink()
    assert (fetch(), hub.offsets) == (original, [0, 0])


@contextmanager
def files_end_at(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_disk_that_fills_is_named_and_the_partial_file_is_not_used(hub, fetch, original, tmp_path):
    with pytest.raises(SetupError, match=f"Cannot save {FILE}.*Make room.*HF_HOME"), files_end_at(PART):
        fetch()
    assert (kept(tmp_path), is_published(tmp_path)) == ([PART], False)
    assert (fetch(), hub.offsets) == (original, [0, PART])


def test_a_file_that_cannot_fit_is_not_begun(hub, fetch, monkeypatch, tmp_path):
    nearly_full = shutil.disk_usage(tmp_path)._replace(free=PART)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: nearly_full)
    with pytest.raises(SetupError, match=r"KB more, and 100 KB is free"):
        fetch()
    assert hub.offsets == []


def test_rate_limits_are_waited_out_with_progress(hub, monkeypatch):
    monkeypatch.setattr(hub_requests, "FIRST_PAUSE_SECONDS", 0.001)
    hub.answers_instead = lambda *request: (429, {}) if hub.requests.count(request) < 3 else None
    labels = []
    open_checkpoint(NAME, progress=lambda label, *_: labels.append(label)).source.fetch(FILE, quiet)
    assert hub.offsets == [0]
    assert {f"Rate limited by the Hub for {seconds} s" for seconds in (0.001, 0.002)} <= set(labels)


@pytest.mark.parametrize("headers", [{"Retry-After": "90"}, {"RateLimit": '"resolvers";r=0;t=90'}], ids=str)
def test_the_hubs_own_waiting_time_is_taken_and_can_be_interrupted(hub, fetch, headers):
    def interrupt(label, done, total):
        if label.startswith("Rate limited"):
            raise InterruptedError(label)

    hub.answers_instead = lambda method, path: (429, headers) if method == "GET" else None
    with pytest.raises(InterruptedError, match="for 90 s"):
        fetch(interrupt)


@pytest.mark.parametrize(("headers", "advice"), [({}, "later"), ({"Retry-After": "3600"}, "in 3600 s")])
def test_waiting_for_a_rate_limit_has_a_bound(hub, fetch, monkeypatch, headers, advice):
    monkeypatch.setattr(hub_requests, "RATE_LIMIT_SECONDS", 0.01)
    hub.answers_instead = lambda method, path: (429, headers)
    with pytest.raises(SetupError, match=f"rate limit.*Try again {advice}.*HF_TOKEN"):
        fetch()


def test_a_gated_model_takes_the_usual_token_and_storage_never_sees_it(hub, monkeypatch):
    hub.token = "hf_right"
    with pytest.raises(SetupError, match=r"is gated\. Accept its terms.*HF_TOKEN"):
        checkpoint_of(NAME)
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(SetupError, match="your token has no access") as refusal:
        checkpoint_of(NAME)
    assert "hf_wrong" not in str(refusal.value)
    monkeypatch.setenv("HF_TOKEN", "hf_right")
    checkpoint_of(NAME).source.fetch(FILE, quiet)
    assert hub.storage_tokens == [None]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((401, {"X-Error-Message": "Invalid credentials in Authorization header"}), "may have expired"),
        ((403, {}), f"refuses {FILE}"),
        ((404, {"X-Error-Code": "EntryNotFound"}), f"lacks {FILE}"),
    ],
)
def test_a_refused_download_is_explained_and_not_repeated(hub, fetch, answer, message):
    hub.answers_instead = lambda method, path: answer if method == "GET" else None
    with pytest.raises(SetupError, match=message):
        fetch()
    assert hub.downloaded_weights() == ["block-0"]
