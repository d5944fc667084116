"""A Hub on loopback that serves one folder, and can be told to fail.

Like the real one, it redirects to another origin for weights.
"""

import contextlib
import hashlib
import json
import select
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socketserver import StreamRequestHandler
from urllib.parse import unquote

NAME = "owner/tiny"
LARGE = (".safetensors", ".gguf")


class MockHub:
    def __init__(self, folder):
        self.revisions = {"a" * 40: folder}  # The last is the newest.
        self.refs = {}  # branches and tags besides main
        self.signature = 0  # Links to the storage that bear another have expired.
        self.storage_answers_instead = lambda: None  # a status
        self.tunnels = []  # the ports that were reached through the proxy
        self.card = {}
        self.tag = lambda data: hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
        self.lists_hashes = True
        self.honours_ranges = True
        self.token = None  # If set, the model is gated.
        self.refusal = None  # a status and an error code
        self.stalls = lambda method, path: False
        self.answers_instead = lambda method, path: None  # a status and headers
        self.spoils = lambda body: body  # A shorter body is a cut connection.
        self.pauses_after = None  # bytes of weights, until `resume` is set
        self.resume = threading.Event()
        self.requests = []
        self.offsets = []  # where each request for weights began
        self.storage_tokens = []
        self.sent = 0  # bytes of weights
        self.shifts_ranges = 0
        self.counting = threading.Lock()

    def environment(self, home):
        """For a process that has its own caches under `home`, as on a machine of its own."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "cache"),
            "HF_TOKEN": "",
            "XDG_CACHE_HOME": str(home),
        }

    def commit_of(self, revision):
        return list(self.revisions)[-1] if revision == "main" else self.refs.get(revision, revision)

    def downloaded_weights(self):
        paths = [path for method, path in self.requests if method == "GET" and path.endswith(".safetensors")]
        return sorted(path.rpartition("/")[2].removesuffix(".safetensors") for path in paths)


@contextlib.contextmanager
def serve_hub(folder):
    hub = MockHub(folder)
    with _serve(hub, Front) as hub.url, _serve(hub, Storage) as hub.storage_url:
        yield hub


@contextlib.contextmanager
def serve_proxy(hub):
    """Gives the host and port of a SOCKS 5 proxy, which leads only to loopback."""
    with _serve(hub, Socks) as url:
        yield url.removeprefix("http://")


@contextlib.contextmanager
def _serve(hub, handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.hub = hub
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            hub.resume.set()
            server.shutdown()


class Socks(StreamRequestHandler):
    def handle(self):
        self.rfile.read(self.rfile.read(2)[1])
        self.wfile.write(b"\5\0")
        port = int.from_bytes(self.rfile.read(10)[-2:])  # after an IPv4 address
        self.server.hub.tunnels.append(port)
        with socket.create_connection(("127.0.0.1", port)) as far, contextlib.suppress(ConnectionError):
            self.wfile.write(b"\5\0\0\1" + bytes(6))
            other = {far: self.connection, self.connection: far}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)


class Handler(BaseHTTPRequestHandler):
    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class Front(Handler):
    def do_GET(self):
        hub = self.server.hub
        path, _, query = self.path.partition("?")
        if NAME not in path:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        hub.requests.append((self.command, path))
        if hub.stalls(self.command, path):
            hub.resume.wait()
        if hub.refusal:
            return self.answer(hub.refusal[0], {"X-Error-Code": hub.refusal[1]})
        if instead := hub.answers_instead(self.command, path):
            return self.answer(*instead)
        if path.startswith("/api/"):
            revision = hub.commit_of(unquote(path.partition("/revision/")[2]) or "main")
            return self.describe(hub, revision, detailed=hub.lists_hashes and "blobs" in query)
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.answer(403 if self.headers["Authorization"] else 401, {"X-Error-Code": "GatedRepo"})
        revision, file = unquote(path.partition("/resolve/")[2]).split("/", 1)
        revision = hub.commit_of(revision)
        data = (hub.revisions[revision] / file).read_bytes()
        headers = {"X-Repo-Commit": revision}
        if not file.endswith(LARGE):
            return self.answer(200, headers | {"ETag": f'"{hub.tag(data)}"'}, data)
        headers |= {"X-Linked-Etag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Linked-Size": len(data)}
        return self.answer(
            302, headers | {"Location": f"{hub.storage_url}/{hub.signature}/{revision}/{file}"}
        )

    do_HEAD = do_GET

    def describe(self, hub, revision, detailed):
        if not (folder := hub.revisions.get(revision)):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        files = []
        for path in filter(Path.is_file, folder.rglob("*")):
            data = path.read_bytes()
            files.append(
                {"rfilename": str(path.relative_to(folder))} | ({"size": len(data)} if detailed else {})
            )
            if detailed and path.suffix in LARGE:
                digest = hashlib.sha256(data).hexdigest()
                files[-1]["lfs"] = {"size": len(data), "sha256": digest, "pointerSize": 130}
        model = {"id": NAME, "sha": revision, "siblings": files, "cardData": hub.card}
        self.answer(200, {}, json.dumps(model).encode())


class Storage(Handler):
    def do_GET(self):
        hub = self.server.hub
        signature, revision, file = unquote(self.path).split("/", 3)[1:]
        if status := hub.storage_answers_instead() or (int(signature) != hub.signature and 403):
            return self.answer(status, {})
        data = (hub.revisions[revision] / file).read_bytes()
        wanted = self.headers["Range"] if hub.honours_ranges else None
        first, _, last = wanted.removeprefix("bytes=").partition("-") if wanted else (0, "", "")
        first, last = int(first) + hub.shifts_ranges, int(last or len(data) - 1) + hub.shifts_ranges
        hub.offsets.append(first)
        hub.storage_tokens.append(self.headers["Authorization"])
        body, pause = hub.spoils(data[first : last + 1]), hub.pauses_after
        with hub.counting:
            hub.sent += len(body)
        headers = {"Content-Range": f"bytes {first}-{last}/{len(data)}"} if wanted else {}
        self.answer(206 if wanted else 200, headers | {"Content-Length": last + 1 - first}, body[:pause])
        if pause is not None:
            hub.resume.wait()
            self.wfile.write(body[pause:])
