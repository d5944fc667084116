"""Codex, with a home of its own."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.clients.running import INSTALLED, run
from tests.daemon.gateway.calling import plain_client
from tests.scripted import ANSWER, THOUGHT

CONFIG = """
model = "{model}"
model_provider = "peerd"
model_context_window = 65536
model_reasoning_effort = "high"
model_reasoning_summary = "auto"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"

[features]
apps = false
plugins = false
remote_plugin = false
daemon_auto_start = false
daemon_updates = false

[model_providers.peerd]
name = "peerd"
base_url = "{url}"
env_key = "PEERD_API_KEY"
stream_idle_timeout_ms = 3600000
request_max_retries = 0
stream_max_retries = 0
"""
QUOTE = 3


def take_turn(url, home, model="tiny"):
    (home / "config.toml").write_text(CONFIG.format(url=url, model=model))
    codex = INSTALLED / "node" / "node_modules" / ".bin" / "codex"
    options = ["--json", "--strict-config", "--skip-git-repo-check", "--sandbox", "read-only"]
    output = run(codex, "exec", *options, "Say hello.", home=home, CODEX_HOME=str(home))
    return [json.loads(line) for line in output.splitlines()]


def said(events):
    """The last text of each kind."""
    return {event["item"]["type"]: event["item"].get("text") for event in events if "item" in event}


@contextmanager
def forcing(url, choice):
    """A relay that makes the first answer a call to one of Codex's tools, with the shortest arguments."""
    requests = []

    class Relay(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            steering = {"max_output_tokens": 200}
            if len(requests) == 1:
                steering |= {"tool_choice": choice, "logit_bias": {QUOTE: 100}}
            with plain_client(url) as http:
                reply = http.post("/responses", json=requests[-1] | steering)
            self.send_response(reply.status_code)
            self.send_header("content-type", reply.headers["content-type"])
            self.end_headers()
            self.wfile.write(reply.content)

    with HTTPServer(("127.0.0.1", 0), Relay) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()


def test_codex_completes_a_turn(url, tmp_path):
    *events, last = take_turn(url, tmp_path)
    assert "Köln" in said(events)["agent_message"]
    assert last["type"] == "turn.completed"
    assert last["usage"]["input_tokens"] > 10000 and last["usage"]["output_tokens"] > 0


@pytest.mark.parametrize(
    ("model", "choice", "result"),
    [
        ("tiny", {"type": "function", "namespace": "goals", "name": "get_goal"}, '"goal":null'),
        # Codex offers this tool only to the models that it knows, hence the alias.
        ("gpt-5.5", {"type": "custom", "name": "apply_patch"}, "invalid patch"),
    ],
    ids=["namespace", "custom"],
)
def test_codex_runs_the_tool_that_the_model_called(url, tmp_path, model, choice, result):
    with forcing(url, choice) as (relay, requests):
        shown = said(take_turn(relay, tmp_path, model))
    assert (shown["reasoning"], shown["agent_message"]) == (THOUGHT, ANSWER)
    *_, call, output = (item for item in requests[1]["input"] if "call_id" in item)
    assert call["name"] == choice["name"] and result in output["output"]
