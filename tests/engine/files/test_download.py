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

from peerd.engine.files import download, hub_requests
from peerd.protocol.errors import SetupError
from tests.engine.driving import checkpoint_of, quiet
from tests.engine.mock_hub import NAME, serve_proxy
from tests.product.harness import wait_until

FILE = "block-0.safetensors"
CHUNK = 16 << 10
PART = 6 * CHUNK  # a third of the file


@pytest.fixture(autouse=True)
def chunks_to_scale(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "DOWNLOAD_CHUNK_SIZE", CHUNK)


@pytest.fixture
def fetch(hub):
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


def test_an_interrupted_download_stops_and_leaves_nothing(hub, fetch, original, tmp_path):
    def interrupt(label, done, total):
        if (label, done, total) == (f"Downloading {FILE}", PART, len(original)):
            raise KeyboardInterrupt

    hub.pauses_after = PART
    with pytest.raises(KeyboardInterrupt):
        fetch(interrupt)
    hub.resume.set()
    wait_until(lambda: not partials(tmp_path))
    assert not is_published(tmp_path)
    assert fetch() == original


def test_an_interrupted_xet_download_stops_too(hub, fetch, monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    hub.stalls = lambda method, path: "/xet/" in path
    headers = {
        "X-Repo-Commit": "a" * 40,
        "X-Linked-Etag": "b" * 64,
        "X-Linked-Size": PART,
        "X-Xet-Hash": "c" * 64,
        "X-Xet-Refresh-Route": f"{hub.url}/{NAME}/token",
        "X-Xet-Cas-Url": f"{hub.url}/{NAME}/xet",
        "X-Xet-Access-Token": "token",
        "X-Xet-Token-Expiration": 2**32,
    }
    hub.answers_instead = lambda method, path: (200, headers)

    def interrupt(label, done, total):
        if total == PART and hub.stalls(*hub.requests[-1]):
            assert partials(tmp_path)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fetch(interrupt)
    wait_until(lambda: not partials(tmp_path))


def test_the_partial_file_of_a_killed_process_is_removed(hub, fetch, original, tmp_path):
    hub.pauses_after = PART
    code = "from peerd.engine.files.checkpoint import open_checkpoint\n"
    code += f"from huggingface_hub import constants; constants.DOWNLOAD_CHUNK_SIZE = {CHUNK}\n"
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
    assert (fetch(), kept(tmp_path)) == (original, [])


def test_cut_connections_are_resumed_for_as_long_as_bytes_arrive(hub, fetch, original):
    hub.spoils = lambda body: body[:CHUNK]
    assert fetch() == original
    assert hub.offsets == list(range(0, len(original), CHUNK))


def test_a_stalled_connection_is_replaced(hub, fetch, original, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.3)
    hub.pauses_after = 2 * PART
    assert fetch() == original
    assert hub.offsets[-1] == 2 * PART


def test_an_expired_link_is_renewed_and_the_download_resumed(hub, fetch, original):
    def cut_and_expire(body):
        hub.signature += 1
        return body[: 2 * PART]

    hub.spoils = cut_and_expire
    assert (fetch(), hub.offsets) == (original, [0, 2 * PART])


def test_a_storage_that_fails_once_part_of_the_way_is_resumed(hub, fetch, original):
    answers = [None, None, 503, None]
    hub.spoils, hub.storage_answers_instead = lambda body: body[: 2 * PART], answers.pop
    assert (fetch(), hub.offsets) == (original, [0, 2 * PART])


def test_an_outage_that_outlasts_the_librarys_tries_starts_the_file_again(hub, fetch, original):
    answers = [None, None, *[503] * 5, None]
    hub.spoils, hub.storage_answers_instead = lambda body: body[: 2 * PART], answers.pop
    assert (fetch(), hub.offsets) == (original, [0, 0, 2 * PART])


def test_a_download_that_gets_nowhere_is_given_up(hub, fetch, tmp_path):
    hub.spoils = lambda body: body[: PART if hub.offsets[-1] == 0 else 0]
    with pytest.raises(SetupError, match=f"needs {FILE}.*cannot be reached"):
        fetch()
    assert (hub.offsets.count(0), kept(tmp_path), is_published(tmp_path)) == (download.ATTEMPTS, [], False)


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("status", [429, 503])
def test_every_request_may_fail_once(hub, original, status, listed):
    hub.lists_hashes = listed
    hub.answers_instead = lambda *request: (status, {}) if hub.requests.count(request) == 1 else None
    assert checkpoint_of(NAME).source.fetch(FILE, quiet).read_bytes() == original


def test_a_question_that_stalls_once_is_asked_again(hub, monkeypatch):
    monkeypatch.setattr(hub_requests, "ANSWER_SECONDS", 0.3)
    hub.stalls = lambda *request: len(hub.requests) == 1
    assert checkpoint_of(NAME).info.blocks == 4


def test_a_file_damaged_on_the_way_never_stays_in_the_cache(hub, fetch, tmp_path):
    hub.spoils = lambda body: body[::-1]
    with pytest.raises(SetupError, match=f"{FILE}.*arrived damaged"):
        fetch()
    assert (kept(tmp_path), is_published(tmp_path)) == ([], False)


def test_two_peers_share_one_download(hub, fetch, original):
    hub.pauses_after = PART
    seen, asked = [set(), set()], ("HEAD", f"/{NAME}/resolve/{'a' * 40}/{FILE}")
    with ThreadPoolExecutor() as pool:
        fetches = [pool.submit(fetch, lambda _, done, total, own=own: own.add(done)) for own in seen]
        try:
            wait_until(lambda: all(seen) and PART in set.union(*seen) and hub.requests.count(asked) == 2)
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
    with pytest.raises(SetupError, match=f"Cannot save {FILE}.*Make room.*HF_HUB_CACHE"), files_end_at(PART):
        fetch()
    assert (kept(tmp_path), is_published(tmp_path)) == ([], False)
    assert fetch() == original


def test_a_file_that_cannot_fit_is_not_begun(hub, fetch, monkeypatch, tmp_path):
    nearly_full = shutil.disk_usage(tmp_path)._replace(free=PART)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: nearly_full)
    hub.pauses_after = 0
    with pytest.raises(SetupError, match=f"Cannot save {FILE}.*it needs .* KB, and .* KB is free"):
        fetch()


@pytest.mark.parametrize("headers", [{"Retry-After": "90"}, {"RateLimit": '"resolvers";r=0;t=90'}], ids=str)
def test_a_rate_limit_is_waited_out_as_told_but_not_for_ever(hub, fetch, pauses, headers):
    hub.answers_instead = lambda method, path: (429, headers)
    with pytest.raises(SetupError, match=r"rate limit.*Try again later.*HF_TOKEN"):
        fetch()
    assert min(pauses) >= 90


def test_a_rate_limit_is_shown(hub, fetch):
    def interrupt(label, done, total):
        if label.startswith("Rate limited"):
            raise InterruptedError

    hub.answers_instead = lambda method, path: (429, {})
    hub.stalls = lambda *request: hub.requests.count(request) == 2
    with pytest.raises(InterruptedError):
        fetch(interrupt)


@pytest.mark.parametrize("scheme", ["socks", "socks5", "socks5h"])
def test_a_socks_proxy_carries_all_of_the_hubs_traffic(hub, original, monkeypatch, scheme):
    for variable in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(variable)
    with serve_proxy(hub) as address:
        monkeypatch.setenv("ALL_PROXY", f"{scheme}://{address}")
        assert checkpoint_of(NAME).source.fetch(FILE, quiet).read_bytes() == original
    assert len(hub.tunnels) >= len(hub.requests) + len(hub.offsets)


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
