"""Real peers whose folders hold only their own shards."""

import hashlib
import shutil

from bench.swarm import local_swarm
from tests.models import save_tiny_llama
from tests.product.harness import events_of, swarmctl


def test_peers_start_join_and_return_with_only_their_own_shards(tmp_path):
    whole = save_tiny_llama(tmp_path / "whole", blocks=2, sharded=True, tied=False)
    front = shutil.copytree(whole, tmp_path / "front", ignore=shutil.ignore_patterns("block-1*", "head*"))
    back = shutil.copytree(whole, tmp_path / "back", ignore=shutil.ignore_patterns("block-0*", "embed*"))
    lines = [f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n" for path in whole.iterdir()]
    (front / "SHA256SUMS").write_text("".join(lines))
    with local_swarm(front) as swarm:
        swarm.start("0:1")
        swarm.model = str(back)
        (joiner,) = swarm.start("1:2")
        answer = swarmctl("generate", "Once", "--max-new-tokens", 3, "--json", "--join", joiner.invite)
        assert events_of(answer.stdout)[-1]["type"] == "done"
        for peer in swarm.peers:
            peer.kill()
        before = joiner.id
        joiner.launch()
        assert joiner.wait_ready().id == before
