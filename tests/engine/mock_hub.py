"""A Hub on loopback that serves one folder, and can be told to fail."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NAME = "owner/tiny"


class MockHub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {"a" * 40: folder}  # The last is the newest.
        self.requests = []
        self.refusal = None  # a status and an error code
        self.stalls = lambda method, path: False
        self.closing = threading.Event()

    def downloaded_weights(self):
        paths = [path for method, path in self.requests if method == "GET" and path.endswith(".safetensors")]
        return sorted(path.rpartition("/")[2].removesuffix(".safetensors") for path in paths)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = self.path.partition("?")[0]
        if NAME not in path:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        hub.requests.append((self.command, path))
        if hub.stalls(self.command, path):
            hub.closing.wait()
        if hub.refusal:
            return self.answer(hub.refusal[0], {"X-Error-Code": hub.refusal[1]})
        if path.startswith("/api/"):
            revision, folder = list(hub.revisions.items())[-1]
            files = [{"rfilename": file.name} for file in folder.iterdir()]
            return self.answer(200, {}, json.dumps({"id": NAME, "sha": revision, "siblings": files}).encode())
        revision, file = path.split("/")[-2:]
        data = (hub.revisions[revision] / file).read_bytes()
        etag = (hashlib.sha256 if file.endswith(".safetensors") else hashlib.sha1)(data).hexdigest()
        return self.answer(200, {"X-Repo-Commit": revision, "ETag": f'"{etag}"'}, data)

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
