"""Layers that hold their own tags share one compiled graph, and each call still carries its layer's."""

import copy
import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import torch_ep
from torch_ep._api import layer_tag
from torch_ep.ops._entry import Entry


class Layer(torch.nn.Module):
    def __init__(self, name, group, experts):
        super().__init__()
        self.tag, self.group = layer_tag(name), group
        self.gate_up, self.down = (torch.nn.Parameter(each.detach().clone()) for each in experts)

    def fused(self, x, ids, weights):
        return torch_ep.mega_moe(x, ids, weights, self.gate_up, self.down, self.group, tag=self.tag)

    def forward(self, x, ids, weights):
        routed = torch_ep.dispatch(x, ids, weights, self.group, capacity=ids.numel(), tag=self.tag)
        x = torch_ep.combine(routed.rows, routed.handle, self.group, tag=self.tag)
        if torch.is_grad_enabled():
            return checkpoint(self.fused, x, ids, weights, use_reentrant=False)
        return self.fused(x, ids, weights)


@pytest.fixture
def tags(monkeypatch):
    """The tag of each call that reaches a back end."""
    seen, backend = [], Entry.backend

    def noting(entry, op, like, call, inputs):
        seen.append(call.signature.tag)
        return backend(entry, op, like, call, inputs)

    monkeypatch.setattr(Entry, "backend", noting)
    return seen


def test_compiled_layers_share_a_graph(group, routing, experts, tags):
    counter = CompileCounterWithBackend("inductor")
    for name in "abc":
        layer = copy.deepcopy(Layer(name, group, experts))
        layer.compile(backend=counter, fullgraph=True)
        tags.clear()
        layer(*routing(5)).sum().backward()
        assert tags == [layer.tag.number] * 6
    assert counter.frame_count == 1


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_layer_keeps_its_tag(group, routing, experts, tags, strict):
    layer, file = Layer("a", group, experts), io.BytesIO()
    with torch.no_grad():
        torch.export.save(torch.export.export(layer, routing(5), strict=strict), file)
        torch.export.load(file).module()(*routing(5))
    assert tags == [layer.tag.number] * 3


@pytest.mark.parametrize("tag", [-(2**63), -1, 2**63 - 1])
def test_any_int64_reaches_forward_and_backward(group, routing, experts, tags, tag):
    layer = Layer("a", group, experts)
    layer.tag = tag
    layer(*routing(5)).sum().backward()
    assert tags == [tag] * 7 and {type(each) for each in tags} == {int}


@pytest.mark.gpu
def test_layers_share_a_graph_under_cuda_graphs_too(tags):
    def rand(*shape):
        return torch.randn(shape, device="cuda").bfloat16().div(8).requires_grad_()

    inputs = rand(33, 128), torch.randint(4, (33, 2), device="cuda"), rand(33, 2)
    torch._dynamo.utils.counters.clear()
    with torch_ep.ExpertGroup(num_experts=4, top_k=2, hidden=128, max_tokens=64, backend="cuda") as group:
        layers = [Layer(name, group, (rand(4, 128, 128), rand(4, 128, 64))) for name in "ab"]

        def step():
            torch.compiler.cudagraph_mark_step_begin()
            y = layers[1](layers[0](*inputs), *inputs[1:])
            return [each.clone() for each in (y.detach(), *torch.autograd.grad(y.sum(), [inputs[0], layers[0].down]))]

        wanted, load = step(), group.expert_load.clone()
        for layer in layers:
            layer.compile(mode="reduce-overhead", fullgraph=True)
        for _ in range(4):
            tags.clear()
            torch.testing.assert_close(step(), wanted, rtol=0, atol=0)
        assert tags == [], "the last step was not replayed"
        assert torch.equal(group.expert_load, 5 * load)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
