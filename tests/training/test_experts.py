"""`torch_ep.nn.Experts` alone, on one device."""

import copy
import pickle

import pytest
import torch

import torch_ep
from tests.training import _model as m
from torch_ep.testing import reference_moe


def routing(seed, device, dtype):
    x, scores = m.batch(seed, 24, device)
    weights, ids = scores.softmax(1).topk(m.TOP_K)
    return x.to(dtype).requires_grad_(), ids, weights.requires_grad_()


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("activation", [torch_ep.SwiGLU(1.702, 0.5, 1.0), torch_ep.GeGLU(), torch_ep.ReLU2()], ids=repr)
def test_it_matches_the_reference(activation, bias):
    experts = torch_ep.nn.Experts(m.EXPERTS, m.HIDDEN, 24, activation=activation, bias=bias, dtype=torch.float64)
    x, ids, weights = routing(0, "cpu", torch.float64)
    gate_up, down, *biases = experts.parameters()
    biases = dict(zip(("gate_up_bias", "down_bias"), biases, strict=False))
    assert len(biases) == 2 * bias
    ours = experts(x, ids, weights)
    exact = reference_moe(x, ids, weights, gate_up, down, activation=activation, **biases)
    torch.testing.assert_close(ours, exact)
    inputs = [x, weights, *experts.parameters()]
    torch.testing.assert_close(torch.autograd.grad(ours, inputs, x), torch.autograd.grad(exact, inputs, x))


def test_parameters_and_copies():
    experts = torch_ep.nn.Experts(4, 16, 8)
    shapes = {name: tuple(tensor.shape) for name, tensor in experts.state_dict().items()}
    assert shapes == {"gate_up_proj": (4, 16, 16), "down_proj": (4, 16, 8)}
    assert 0.2 < experts.gate_up_proj.abs().max() <= 0.25
    inputs = torch.randn(3, 16), torch.tensor([[0], [3], [-1]]), torch.ones(3, 1)
    for twin in copy.deepcopy(experts), pickle.loads(pickle.dumps(experts)):
        assert torch.equal(twin(*inputs), experts(*inputs))
    assert experts.to("meta")(*(tensor.to("meta") for tensor in inputs)).shape == (3, 16)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"num_experts": 0}, ValueError, "num_experts must be from 1 to .*, got 0"),
        ({"hidden": 12}, ValueError, "hidden must be a multiple of 8, got 12"),
        ({"intermediate": 8.0}, TypeError, r"intermediate must be an int, got 8\.0"),
        ({"activation": "silu"}, TypeError, "activation must be .* got 'silu'"),
        ({"saved_rows": -1}, ValueError, "saved_rows must be from 0 to .*, got -1"),
        ({"headroom": -1}, ValueError, "headroom must be from 0 to .*, got -1"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        torch_ep.nn.Experts(**{"num_experts": 4, "hidden": 16, "intermediate": 8, **change})


@pytest.mark.gpu
def test_a_training_step_needs_no_sync_and_replays_from_a_graph():
    experts = torch_ep.nn.Experts(m.EXPERTS, m.HIDDEN, m.INTERMEDIATE, device="cuda", dtype=torch.bfloat16)
    captured = copy.deepcopy(experts)

    def step(layer, x, ids, weights):
        layer.zero_grad()
        x = x.detach().requires_grad_()
        layer(x, ids, weights.detach().requires_grad_()).float().square().mean().backward()
        torch_ep.clip_grad_norm_(layer.parameters(), 1.0)
        torch.optim.SGD(layer.parameters(), lr=10.0).step()
        return x.grad

    batches = [routing(seed, "cuda", torch.bfloat16) for seed in range(3)]
    step(copy.deepcopy(experts), *batches[0])  # compiles the kernels
    static = [tensor.detach().clone() for tensor in batches[0]]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step(captured, *static)
    for inputs in batches:
        before = experts.down_proj.detach().clone()
        torch.cuda.set_sync_debug_mode("error")
        try:
            eager = step(experts, *inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        for place, tensor in zip(static, inputs, strict=True):
            place.copy_(tensor.detach())
        graph.replay()
        assert torch.equal(replayed, eager)
        assert all(map(torch.equal, captured.parameters(), experts.parameters()))
        assert not torch.equal(experts.down_proj, before)
