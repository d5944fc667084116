import itertools
from contextlib import ExitStack

import peft
import pytest
import torch
import transformers

from bench.swarm import local_swarm
from peerd.client import InvalidRequest
from peerd.research import swarm_model
from tests.engine.torch.checkpoints import whole_model
from tests.research.support import assert_close, left_padded, peers_here, token_ids


def with_prompt(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4))


def loss_curve(model, folder):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=6,
        per_device_train_batch_size=4,
        learning_rate=0.05,
        logging_steps=1,
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )
    examples = [{"input_ids": ids, "labels": ids} for ids in token_ids(4, 10)]
    trainer = transformers.Trainer(model, arguments, train_dataset=examples)
    trainer.train()
    return torch.tensor([line["loss"] for line in trainer.state.log_history if "loss" in line])


def test_killing_a_peer_in_the_middle_of_tuning_leaves_the_loss_curve_the_same(tiny_model, tmp_path):
    expected = loss_curve(with_prompt(whole_model(tiny_model)), tmp_path)
    assert expected[-1] < expected[0]
    with local_swarm(tiny_model) as swarm, ExitStack() as stack:
        (tail,) = swarm.start("3:6")
        invite = stack.enter_context(peers_here(tiny_model, "0:3", join=[tail.invite]))
        model, passes = stack.enter_context(swarm_model(invite)), itertools.count(1)

        def lose_the_tail_before_the_third_backward(*_):
            if next(passes) == 3:  # Its successors part the blocks in a new place.
                stack.enter_context(peers_here(tiny_model, "3:4", "4:6", join=[invite]))
                tail.kill()

        model.lm_head.register_forward_hook(lose_the_tail_before_the_third_backward)
        assert_close(loss_curve(with_prompt(model), tmp_path), expected)
        assert tail.process.returncode is not None


def test_a_prompt_saves_loads_and_generates_as_it_does_locally(tiny_pair, tiny_model, tmp_path):
    ids, options = token_ids(1, 5), {"eos_token_id": None, "pad_token_id": 0}
    with swarm_model(tiny_pair.invite) as model:
        with_prompt(model).save_pretrained(tmp_path)
    local = peft.PeftModel.from_pretrained(whole_model(tiny_model), tmp_path)
    expected = local.generate(input_ids=ids, max_new_tokens=6, **options)
    with swarm_model(tiny_pair.invite) as model:
        assert not torch.equal(model.generate(ids, max_new_tokens=6, **options), expected)
        tuned = peft.PeftModel.from_pretrained(model, tmp_path)
        assert torch.equal(tuned.generate(input_ids=ids, max_new_tokens=6, **options), expected)
        with tuned.inference_session(max_length=16) as session:
            parts = [
                tuned.generate(each, max_new_tokens=3, session=session, **options) for each in (ids, None)
            ]
        assert torch.equal(torch.cat(parts, dim=1), expected)


def test_a_prompt_before_left_padding_is_refused(tiny_pair):
    with swarm_model(tiny_pair.invite) as model, pytest.raises(InvalidRequest, match="padding between"):
        with_prompt(model)(**left_padded([5, 2]))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.LoraConfig(task_type="CAUSAL_LM"), "LoRA and the like.*swarm_model's `adapter`"),
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "Prefix tuning"),
    ],
)
def test_methods_that_need_the_blocks_are_refused(tiny_pair, config, message):
    with swarm_model(tiny_pair.invite) as model, pytest.raises(InvalidRequest, match=message):
        peft.get_peft_model(model, config)(input_ids=token_ids(1, 3))
