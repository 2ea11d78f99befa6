"""Adapters on `torch_ep.nn.Experts`, alone and under `parallelize`."""

import copy
import math
import pickle
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict

import torch_ep
from tests.training import _model as m
from tests.training.test_experts import routing
from torch_ep.testing import reference_moe


def randomized(module):
    for name, parameter in module.named_parameters():
        if name.endswith("lora_b"):
            torch.nn.init.normal_(parameter, std=0.2)
    return module


@pytest.mark.parametrize("matrices", [["gate_up", "down"], ["down"]])
@pytest.mark.parametrize("activation", [torch_ep.SwiGLU(), torch_ep.ReLU2()], ids=repr)
def test_only_the_adapters_train_and_they_start_as_no_change(activation, matrices):
    experts = torch_ep.nn.Experts(m.EXPERTS, m.HIDDEN, 24, activation=activation, bias=True, dtype=torch.float64)
    x, ids, weights = routing(0, "cpu", torch.float64)
    (before := experts(x, ids, weights)).sum().backward()
    experts.add_adapters(3, scale=0.5, matrices=matrices, dtype=torch.float64)
    assert torch.equal(experts(x, ids, weights), before)
    assert all(parameter.grad is None for parameter in experts.parameters())
    trained = {name: each for name, each in randomized(experts).named_parameters() if each.requires_grad}
    assert list(trained) == [f"{name}_lora_{part}" for name in matrices for part in "ab"]

    options = {f"{n}_lora": torch_ep.LoRA(trained[f"{n}_lora_a"], trained[f"{n}_lora_b"], 0.5) for n in matrices}
    options |= {"gate_up_bias": experts.gate_up_proj_bias, "down_bias": experts.down_proj_bias}
    exact = reference_moe(x, ids, weights, experts.gate_up_proj, experts.down_proj, activation=activation, **options)
    ours, inputs = experts(x, ids, weights), [x, weights, *trained.values()]
    torch.testing.assert_close(*((y, torch.autograd.grad(y, inputs, x)) for y in (ours, exact)))
    compiled = torch.compile(experts, fullgraph=True, backend="eager")
    for twin in copy.deepcopy(experts), pickle.loads(pickle.dumps(experts)), compiled:
        assert torch.equal(twin(x, ids, weights), ours)


def test_each_matrix_may_have_a_rank_and_a_scale_of_its_own():
    experts = torch_ep.nn.Experts(4, 16, 8, dtype=torch.bfloat16)
    experts.add_adapters(2, matrices=["down"])
    first = randomized(experts).down_lora_b.clone()
    experts.add_adapters(5, scale=4, matrices=["gate_up"])
    assert torch.equal(experts.down_lora_b, first) and first.dtype == torch.float32
    assert repr(experts).endswith("down_lora=(rank=2, scale=1.0), gate_up_lora=(rank=5, scale=4.0))")
    experts.reset_parameters()
    assert not experts.down_lora_b.any() and 0.2 < experts.gate_up_lora_a.abs().max() <= 0.25


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"rank": 129}, ValueError, "rank must be from 1 to 128, got 129"),
        ({"scale": math.nan}, ValueError, "scale must be finite in float32, got nan"),
        ({"scale": "2"}, TypeError, "scale must be a number, got '2'"),
        ({"dtype": torch.float16}, TypeError, "dtype must be torch.float32 or .* got torch.float16"),
        ({"matrices": "down"}, ValueError, "matrices must be a list of .* got 'down'"),
        ({"matrices": iter(["gate_up"])}, ValueError, "matrices must be a list of .* got <list_iterator"),
        ({"matrices": ["gate_up", "up"]}, ValueError, "must be one of 'gate_up', 'down', got 'up'"),
        ({"matrices": ["gate_up", "down"]}, ValueError, "down has an adapter already"),
    ],
)
def test_a_refusal_changes_nothing(change, error, message):
    experts = torch_ep.nn.Experts(4, 16, 8)
    experts.add_adapters(2, matrices=["down"])
    with pytest.raises(error, match=message):
        experts.add_adapters(**{"rank": 2, "matrices": ["gate_up"], **change})
    assert len(experts.state_dict()) == 4


def adapted():
    model = m.Model(layers=1)
    model.blocks[0].experts.add_adapters(8, scale=0.5)
    return randomized(model)


class Merged(torch.nn.Module):
    def __init__(self, experts):
        super().__init__()
        for name, parameter in experts.named_parameters():
            self.register_parameter(name, parameter)

    def forward(self, *inputs):
        merged = SimpleNamespace(
            gate_up_proj=self.gate_up_proj + 0.5 * self.gate_up_lora_b @ self.gate_up_lora_a,
            down_proj=self.down_proj + 0.5 * self.down_lora_b @ self.down_lora_a,
        )
        return m.PlainExperts.forward(merged, *inputs)


def trained_gradients(model):
    return {name: m.whole(each.grad) for name, each in model.named_parameters() if each.grad is not None}


def like_one_process(rank, device, folder, shape):
    model, batches, expected = adapted(), m.uneven_batches(0, device), []
    for dtype in m.DTYPES[device], torch.float64:
        twin = m.OneProcess(model, dtype, device)
        twin.model.blocks[0].experts = Merged(copy.deepcopy(model.blocks[0].experts).to(twin.model.first.weight))
        twin(batches).backward()
        expected.append(trained_gradients(twin.model))
    with m.spread(model, device, shape):
        experts = model.blocks[0].experts
        assert len(experts.down_lora_b.to_local()) <= m.EXPERTS // shape[2]
        model(*batches[rank]).backward()
        m.assert_as_close_as(trained_gradients(model), *expected)
        dcp.save(get_model_state_dict(model), checkpoint_id=folder)
    with m.spread(late := m.Model(layers=1), device, shape), pytest.raises(ValueError, match="before parallelize"):
        late.blocks[0].experts.add_adapters(8)
    state = {name: torch.empty_like(each) for name, each in adapted().state_dict().items()}
    dcp.load(state, checkpoint_id=folder)
    torch.testing.assert_close(state, adapted().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("device", m.DEVICES)
@pytest.mark.parametrize("shape", [(1, 1, 4), (1, 2, 2)], ids=str)
def test_parallelize_splits_adapters_with_their_experts(ranks, tmp_path, device, shape):
    m.on_ranks(ranks, like_one_process, device, tmp_path, shape)
