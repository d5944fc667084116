"""Takes gradients through engines, and through the whole transformers model."""

import numpy as np
import torch

from peerd.protocol.engine import Work
from peerd.protocol.model import Tensor
from tests.engine.driving import values


def tensor(rows):
    return Tensor("float32", rows.shape, rows.tobytes())


def noise(lengths, width):
    """Hidden states and their outputs' gradients."""
    return np.random.default_rng(0).standard_normal((2, sum(lengths), width), np.float32)


def apart(rows, lengths):
    return np.split(rows, np.cumsum(lengths)[:-1])


def finish(slices):
    try:
        while True:
            next(slices)
    except StopIteration as end:
        return values(end.value)


def least_bytes(engine, blocks, lengths):
    return engine.info.backward.size(blocks.count, sum(lengths))


def backward(engine, blocks, lengths, hidden, gradient, budget=None):
    budget = budget or engine.ample_backward_bytes(blocks, sum(lengths))
    return finish(engine.backward(blocks, lengths, tensor(hidden), tensor(gradient), budget))


def forward(engine, blocks, lengths, hidden):
    """Of rows without ids."""
    works = [
        Work(engine.new_cache(blocks), [-1] * len(rows), 0, tensor(rows), outputs=len(rows))
        for rows in apart(hidden, lengths)
    ]
    return np.concatenate([values(outcome.hidden) for outcome in engine.run(works)])


def autograd(model, blocks, lengths, hidden, gradient):
    """The blocks' outputs, and their inputs' gradients."""
    count = model.config.num_hidden_layers
    stack = next(
        each for each in model.modules() if isinstance(each, torch.nn.ModuleList) and len(each) == count
    )
    inputs, outputs = [], []
    with (
        stack[blocks.start].register_forward_pre_hook(lambda _, given: (inputs[-1].clone(), *given[1:])),
        stack[blocks.end - 1].register_forward_hook(
            lambda _, __, made: outputs.append(made if torch.is_tensor(made) else made[0])
        ),
    ):
        for rows in apart(hidden, lengths):
            inputs.append(torch.tensor(rows[None], dtype=model.dtype, requires_grad=True))
            model(torch.zeros((1, len(rows)), dtype=torch.long), use_cache=False)
    output = torch.cat(outputs, 1)[0]
    gradients = torch.autograd.grad(output, inputs, torch.tensor(gradient, dtype=model.dtype))
    return output.detach().float().numpy(), torch.cat(gradients, 1)[0].float().numpy()


def error(actual, expected):
    """The largest, as a share of the largest value."""
    return np.abs(actual - expected).max() / np.abs(expected).max()
