"""Random adapters, made and applied by peft itself."""

import peft
import torch

from tests.engine.torch.checkpoints import whole_model


def save_adapter(folder, model, **settings):
    """Returns peft's model, loaded again from what it saved."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    config = peft.LoraConfig(**{"task_type": "CAUSAL_LM", "init_lora_weights": False} | settings)
    peft.get_peft_model(whole_model(model), config).save_pretrained(folder)
    return peft.PeftModel.from_pretrained(whole_model(model), folder).eval()


def greedy_tokens(model, prompt, count):
    ids = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=count, eos_token_id=None)
    return ids[0, len(prompt) :].tolist()
