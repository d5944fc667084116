"""Real peers behind a link that `tc` holds to 5 Mbit/s."""

import subprocess
import sys

from tests.models import save_tiny_llama
from tests.product.namespaces import open_lan


def test_a_crowd_keeps_the_queues_bounded_and_a_cancel_is_confirmed(tmp_path):
    model = save_tiny_llama(tmp_path / "wide", blocks=2, hidden_size=512, num_attention_heads=8)
    with open_lan(model, tmp_path):  # skips where namespaces cannot be made
        pass
    arguments = ["--model", model, "--spans", "0:1", "1:2", "--prompts", "5", "--tokens", "600"]
    done = subprocess.run(
        [sys.executable, "-m", "bench.slow_link", *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| 5 | 4 | 0 |" in done.stdout
