"""Runs the clients that `make clients` installs, each told to contact nothing but the gateway."""

import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

from bench.swarm import local_swarm
from tests.daemon.gateway.calling import KEY, url_of

HERE = Path(__file__).parent
INSTALLED = HERE.parents[1] / ".venv" / "clients"

_LITELLM_DOWNLOADS = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS")
_QUIET = {"DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"} | {
    f"LITELLM_LOCAL_{name}": "True" for name in _LITELLM_DOWNLOADS
}


@contextmanager
def serving(model, first, second, *options):
    """The base URL of a swarm of two peers."""
    with local_swarm(model) as swarm:
        entry = swarm.launch(first, "--http", "127.0.0.1:0", "--api-key", KEY, *options).wait_ready()
        swarm.start(second)
        yield f"{url_of(entry)}/v1"


def run(*command, home, stdin="", cwd=None, **variables):
    """It inherits none of the user's keys, proxies or settings."""
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "PEERD_API_KEY": KEY} | _QUIET | variables
    done = subprocess.run(
        command, input=stdin, cwd=cwd or home, env=environment, capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout
