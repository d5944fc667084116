import torch

from bench.swarm import local_swarm
from peerd.research import swarm_model
from tests.engine.driving import greedy, split
from tests.tiny_gguf import BLOCKS, save_tiny_gguf


def test_a_gguf_swarm_gives_a_model_and_a_tokenizer_that_answer_as_its_peers_do(tmp_path):
    file = save_tiny_gguf(tmp_path / "tiny.gguf", "F16")
    with local_swarm(file) as swarm, swarm_model(swarm.start(f"0:{BLOCKS}")[0].invite) as model:
        prompt = model.tokenizer("Once upon a time").input_ids
        tokens = greedy(split(file, [0, BLOCKS], "auto"), prompt, 5)
        logits = model(input_ids=torch.tensor([prompt + tokens])).logits
    assert logits[0, len(prompt) - 1 : -1].argmax(-1).tolist() == tokens
