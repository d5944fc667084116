"""A GPU's formats, as far as the CPU can show them."""

import torch

from peerd.engine.torch import Numerics


@torch.inference_mode()
def test_int8_products_in_float16_are_right_up_to_the_largest_that_it_holds():
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(256, 64), 10_000 * torch.randn(3, 256)
    expected = layer(inputs)
    Numerics("cpu", torch.float16, "int8").place_block(layer.half())
    assert (layer(inputs.half()) - expected).norm() < 0.01 * expected.norm()


def test_cudnns_attention_is_off_once_a_block_is_placed():
    torch.backends.cuda.enable_cudnn_sdp(True)  # as in a new process
    Numerics().place_block(torch.nn.Linear(1, 1))
    assert not torch.backends.cuda.cudnn_sdp_enabled()
