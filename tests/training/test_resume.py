"""Distributed checkpoints do not depend on the mesh."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import torch_ep
from tests.training import _model as m


def everything(model, optimizer):
    moments = {
        f"{key} of {name}": m.whole(value)
        for name, parameter in model.named_parameters()
        for key, value in optimizer.state[parameter].items()
    }
    return m.weights(model) | moments


def save_and_load(rank, device, folder, experts, shape, other_shapes, names=m.NAMES):
    def step(model, optimizer):
        model(*m.batch(rank // 2 if "tp" in names else rank, 16, device, experts)).backward()
        optimizer.step()
        optimizer.zero_grad()

    model = m.Model(layers=1, experts=experts, bias=device == "cpu")
    with m.spread(model, device, shape, names):
        optimizer = torch.optim.AdamW(model.parameters())
        step(model, optimizer)
        step(model, optimizer)
        dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)
        saved = everything(model, optimizer)
    assert len(saved) == 4 * len(list(model.parameters()))

    for other in other_shapes:
        with torch.device("meta"):
            model = m.Model(layers=1, experts=experts, bias=device == "cpu")
        with m.spread(model, device, other, names):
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


def test_a_checkpoint_moves_between_tensor_and_context_parallelism(ranks, tmp_path):
    names = "cp", "ep", "tp"
    m.on_ranks(ranks, save_and_load, "cpu", tmp_path, m.EXPERTS, (1, 2, 2), [(2, 1, 2), (2, 2, 1)], names)


@pytest.mark.parametrize("experts", [pytest.param(2, marks=pytest.mark.exhaustive), 6])
def test_experts_that_do_not_divide_among_the_shards(ranks, tmp_path, experts):
    m.on_ranks(ranks, save_and_load, "cpu", tmp_path, experts, (1, 2, 2), [(1, 4, 1), (2, 1, 2)])


def counting(shift):
    """A tiny model, in which each weight is its position plus `shift`."""
    model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(8, 4), torch_ep.nn.Experts(4, 8, 8, bias=True)))
    for parameter in model.parameters():
        parameter.data = torch.arange(parameter.numel()).view_as(parameter) + float(shift)
    return model


def stepped(model):
    """The optimizer, after one step in which each weight is its own gradient."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.step()
    return optimizer


def load_format_1(rank, device, shape):
    model, expected = counting(7), counting(0)
    with m.spread(model, device, shape):
        optimizer = stepped(model)
        state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=Path(__file__).with_name("format_1"))
        set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
        loaded = everything(model, optimizer)
    torch.testing.assert_close(loaded, everything(expected, stepped(expected)), rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(1, 2, 2), (1, 1, 4)], ids=str)
def test_a_checkpoint_of_the_first_release_loads_whole(ranks, shape):
    """Release 0.1.0 wrote `format_1` on the first mesh with torch 2.11, from `counting(0)` and `stepped`."""
    m.on_ranks(ranks, load_format_1, "cpu", shape)
