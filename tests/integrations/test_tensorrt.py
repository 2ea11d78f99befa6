# Needs `pip install torch-tensorrt-rtx==2.13.0` beside torch 2.13 (a CPU build will do), and skips without it.
"""Torch-TensorRT's real lowering and partitioner, with `dryrun=True`: no engine is built, and all runs in Torch."""

import importlib.util
import os
from unittest.mock import patch

import pytest
import torch

import torch_ep
from torch_ep.integrations import tensorrt
from torch_ep.ops._entry import Entry

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("torch_tensorrt") is None, reason="needs torch-tensorrt-rtx==2.13.0 and torch 2.13"
)

SETTINGS = {"dryrun": True, "min_block_size": 1}
CALLS = ["rail_barrier", "dispatch", "dispatch", "combine", "mega_moe", "rail_barrier"]


@pytest.fixture(scope="module", autouse=True)
def torch_tensorrt():
    """The package, on a pretended GPU and without its C++ runtime."""
    isfile = os.path.isfile
    with (
        patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        patch("torch.cuda.current_device", return_value=0),
        patch("torch.cuda.mem_get_info", return_value=(2**36, 2**36)),
        patch("torch._C._CudaDeviceProperties", object, create=True),
    ):
        with patch("os.path.isfile", lambda path: "libtorchtrt" not in str(path) and isfile(path)):
            import torch_tensorrt
        with patch("torch_tensorrt.dynamo._compiler.to_torch_device", return_value=torch.device("cpu")):
            yield torch_tensorrt


@pytest.fixture
def calls(monkeypatch):
    """The ops that reach a back end."""
    seen, backend = [], Entry.backend
    monkeypatch.setattr(Entry, "backend", lambda entry, op, *args: seen.append(op) or backend(entry, op, *args))
    return seen


class Model(torch.nn.Module):
    def __init__(self, group):
        super().__init__()
        self.group = group
        self.before, self.between, self.after = (torch.nn.Linear(16, 16) for _ in range(3))
        self.gate_up, self.down = torch.nn.Parameter(torch.randn(4, 16, 16)), torch.nn.Parameter(torch.randn(4, 16, 8))

    def forward(self, x, ids, weights):
        torch_ep.rail_barrier(self.group)  # Its input is constant.
        torch_ep.dispatch(x, ids, weights, self.group, capacity=ids.numel())  # Its outputs are unused.
        routed = torch_ep.dispatch(self.before(x), ids, weights, self.group, capacity=ids.numel())
        y = torch_ep.combine(self.between(routed.rows).relu(), routed.handle, self.group, weights=routed.weights)
        z = torch_ep.mega_moe(x, ids, weights, self.gate_up, self.down, self.group)  # It could run first.
        torch_ep.rail_barrier(self.group, tag=1)
        return self.after(y + z)


@pytest.fixture
def model():
    torch.manual_seed(0)
    with torch_ep.ExpertGroup(num_experts=4, top_k=2, hidden=16, max_tokens=64, device="cpu") as group:
        yield Model(group).requires_grad_(False)


def routing(tokens):
    return torch.randn(tokens, 16), torch.randint(4, (tokens, 2)), torch.rand(tokens, 2)


def targets(module):
    return {str(node.target) for node in module.graph.nodes}


@pytest.mark.parametrize("dynamic", [False, True])
def test_dense_parts_go_to_engines_and_the_ops_stay_between_them(model, calls, dynamic):
    if dynamic:
        shapes = [{0: torch.export.Dim("T", max=64)}] * 3
        compiled = tensorrt.compile(torch.export.export(model, routing(5), dynamic_shapes=shapes), **SETTINGS)
    else:
        compiled = tensorrt.compile(model, routing(5), **SETTINGS)
    assert calls == []

    engines = [targets(part) for name, part in compiled.named_children() if "_run_on_acc" in name]
    assert sum("aten.linear.default" in engine for engine in engines) == 3
    assert not any(target.startswith("ep.") for engine in engines for target in engine)

    inputs = routing(9 if dynamic else 5)
    got = compiled(*inputs)
    assert calls == CALLS
    torch.testing.assert_close(got, model(*inputs))


def test_the_stock_path_is_refused_since_it_would_lose_the_barriers(torch_tensorrt, model, calls):
    inputs, dense = routing(5), torch.export.export(model.after, (torch.randn(5, 16),))
    with pytest.raises(RuntimeError, match=r"compile it with torch_ep\.integrations\.tensorrt\.compile"):
        torch_tensorrt.dynamo.compile(torch.export.export(model, inputs), inputs, **SETTINGS)
    assert calls == []
    torch_tensorrt.dynamo.compile(dense, inputs[:1], **SETTINGS)

    with patch("torch_ep._compat.tensorrt.is_ep", return_value=False):
        compiled = torch_tensorrt.dynamo.compile(torch.export.export(model, inputs), inputs, **SETTINGS)
    assert calls == ["rail_barrier"] * 2
    calls.clear()
    compiled(*inputs)
    assert sorted(calls) == ["combine", "dispatch", "mega_moe"]


@pytest.mark.parametrize("change", ["drop", "swap"])
def test_a_changed_sequence_is_an_error(torch_tensorrt, model, change):
    def meddle(module, settings):
        first, last = module.graph.find_nodes(op="call_function", target=torch.ops.ep.rail_barrier.default)
        if change == "drop":
            module.graph.erase_node(last)
        else:
            after_first = first.next
            for node in (*first.all_input_nodes, first):
                last.prepend(node)
            for node in (*last.all_input_nodes, last):
                after_first.prepend(node)
        return module

    lowering = torch_tensorrt.dynamo.lowering.passes._aten_lowering_pass.ATEN_POST_LOWERING_PASSES
    with (
        patch.object(lowering, "passes", [*lowering.passes, meddle]),
        pytest.raises(RuntimeError, match="changed the sequence of ep ops"),
    ):
        tensorrt.compile(model, routing(5), **SETTINGS)


def test_settings_that_cannot_work_are_refused(model):
    with pytest.raises(ValueError, match="enable_autocast=True would run the ep ops"):
        tensorrt.compile(model, routing(5), enable_autocast=True)
    with pytest.raises(ValueError, match="inputs must be given"):
        tensorrt.compile(model)
