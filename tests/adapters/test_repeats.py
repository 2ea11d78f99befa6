"""Thin tasks read their stages with ordinary loads. A stage that is freed too soon shows only at real sizes."""

import pytest
import torch

import torch_ep
from torch_ep.cli._layers import SHAPES, random_layer


@pytest.mark.gpu
def test_a_real_layer_gives_the_same_bits_every_time():
    layer = random_layer(SHAPES["qwen3-30b"], torch.device("cuda"))
    adapters = {}
    for name, matrices in ("gate_up_lora", layer.gate_up), ("down_lora", layer.down):
        experts, lines, columns = matrices.shape
        factors = (matrices.new_empty(size).normal_(std=0.1) for size in [(experts, 16, columns), (experts, lines, 16)])
        adapters[name] = torch_ep.LoRA(*(each.requires_grad_() for each in factors))
    inputs = [layer.x.requires_grad_(), *(factor for each in adapters.values() for factor in each[:2])]

    def step():
        y = torch_ep.mega_moe(*layer, **adapters)
        return y, *torch.autograd.grad(y, inputs, layer.x.detach())

    first = step()
    for _ in range(60):
        assert all(map(torch.equal, step(), first))
