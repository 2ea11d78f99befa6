"""Distributed checkpoints do not depend on the mesh."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from tests.training import _model as m


def everything(model, optimizer):
    moments = {
        f"{key} of {name}": m.whole(value)
        for name, parameter in model.named_parameters()
        for key, value in optimizer.state[parameter].items()
    }
    return m.weights(model) | moments


def save_and_load(rank, device, folder, experts, shape, other_shapes):
    def step(model, optimizer):
        model(*m.batch(rank, 16, device, experts)).backward()
        optimizer.step()
        optimizer.zero_grad()

    model = m.Model(experts=experts, bias=device == "cpu")
    with m.spread(model, device, shape):
        optimizer = torch.optim.AdamW(model.parameters())
        step(model, optimizer)
        step(model, optimizer)
        dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)
        saved = everything(model, optimizer)
    assert len(saved) == 4 * len(list(model.parameters()))

    for other in other_shapes:
        with torch.device("meta"):
            model = m.Model(experts=experts, bias=device == "cpu")
        with m.spread(model, device, other):
            model.to_empty(device=device)
            optimizer = torch.optim.AdamW(model.parameters())
            state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
            dcp.load(state, checkpoint_id=folder)
            set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
            torch.testing.assert_close(everything(model, optimizer), saved, rtol=0, atol=0)
            step(model, optimizer)
            for name, weight in m.weights(model).items():
                assert weight.isfinite().all()
                assert not torch.equal(weight, saved[name])


@pytest.mark.parametrize("device", m.DEVICES)
def test_a_checkpoint_from_ep_2_loads_bit_for_bit_at_ep_1_and_4(ranks, device, tmp_path):
    m.on_ranks(ranks, save_and_load, device, tmp_path, m.EXPERTS, (1, 2, 2), [(2, 2, 1), (1, 1, 4)])


@pytest.mark.parametrize("experts", [2, 6])
def test_experts_that_do_not_divide_among_the_shards(ranks, tmp_path, experts):
    m.on_ranks(ranks, save_and_load, "cpu", tmp_path, experts, (1, 2, 2), [(1, 4, 1), (2, 1, 2)])
