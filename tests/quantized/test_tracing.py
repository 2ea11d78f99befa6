"""opcheck, Inductor, export and CUDA graphs, on one rank in this process."""

import io

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torch_ep
from tests.contract import _kit
from tests.contract._setups import cpu_threads, phases
from tests.quantized._layers import FORMATS, make, quantized, step
from torch_ep.testing import capture

CPU, GPU = cpu_threads(1)[0], pytest.param(phases(1)[0], marks=pytest.mark.gpu, id="kernels")
each_device = pytest.mark.parametrize("setup", [pytest.param(CPU, id="cpu"), GPU])
each_format = pytest.mark.parametrize("kind", FORMATS)


@pytest.fixture
def layer(setup, kind):
    problem = make(setup, kind, [9])
    with setup.group(problem, max_tokens=64) as group:
        yield group, quantized(problem.local(0, setup.device), kind)
        group.check()
    torch.compiler.reset()


def routed_fp8(group, x, ids, weights, capacity):
    routed = torch_ep.dispatch(x, ids, weights, group, capacity=capacity)
    rows = torch_ep.dequantize(routed.rows, torch.bfloat16)
    return torch_ep.combine(rows, routed.handle, group, weights=routed.weights)


class Calls(TorchDispatchMode):
    """The arguments that each `ep` op received."""

    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, op, types, args, kwargs=None):
        if op.namespace == "ep":
            self.seen[op] = args
        return op(*args, **(kwargs or {}))


@each_device
@each_format
def test_opcheck(layer, kind):
    group, tensors = layer
    ops = torch.ops.ep
    with Calls() as calls:
        step(group, tensors, saved_rows=7)
        routed_fp8(group, torch_ep.quantize(tensors["x"], "fp8"), tensors["ids"], tensors["weights"], 24)
    assert calls.seen[ops._mega_moe_backward.default][1].shape[0] == 0  # nothing was saved
    leaves = {ops.mega_moe.default: (0, 2), ops._mega_moe_backward.default: ()}
    if kind == "fp8":
        leaves[ops._dispatch_quantized.default] = (3,)
    for op, positions in leaves.items():
        args = [
            arg.detach().requires_grad_(at in positions) if torch.is_tensor(arg) else arg
            for at, arg in enumerate(calls.seen[op])
        ]
        assert set(torch.library.opcheck(op, tuple(args)).values()) == {"SUCCESS"}


@each_device
@each_format
def test_inductor_gives_eagers_bits_for_any_number_of_tokens(layer):
    group, tensors = layer

    @torch.compile(fullgraph=True, dynamic=True)
    def compiled(x, ids, weights, gate_up, down):
        return torch_ep.mega_moe(x, ids, weights, gate_up, down, group)

    for tokens, stance in ((9, "default"), (5, "fail_on_recompile")):
        few = {key: tensors[key][:tokens].clone() for key in ("x", "ids", "weights", "grad")}
        leaves = _kit.leaves_of(few)
        with torch.compiler.set_stance(stance):
            y = compiled(leaves["x"], leaves["ids"], leaves["weights"], tensors["gate_up"], tensors["down"])
        _kit.assert_same_bits(_kit.to_cpu(_kit.backward(y, leaves)), step(group, tensors | few))


@each_device
@pytest.mark.parametrize("kind", ["fp8"])
@pytest.mark.parametrize("capacity", [None, 24])
def test_inductor_dispatches_fp8(layer, capacity):
    group, tensors = layer

    def send(x, ids, weights):
        routed = torch_ep.dispatch(x, ids, weights, group, capacity=capacity)
        return routed.rows, routed.weights

    results = []
    for function in (send, torch.compile(send, fullgraph=True)):
        weights = tensors["weights"].clone().requires_grad_()
        rows, row_weights = function(torch_ep.quantize(tensors["x"], "fp8"), tensors["ids"], weights)
        row_weights.backward(row_weights.detach() + 1)
        results.append({"rows": torch_ep.dequantize(rows), "weights": row_weights, "gradient": weights.grad})
    _kit.assert_same_bits(*results)


@pytest.mark.parametrize(("setup", "kind"), [(CPU, "fp8")])
@pytest.mark.parametrize("compiled", ["all", "quantize", "dispatch", "dequantize"])
def test_the_tokens_gradient_passes_through_compiled_code(layer, compiled):
    group, tensors = layer
    steps = {
        "quantize": lambda x: torch_ep.quantize(x, "fp8"),
        "dispatch": lambda x: torch_ep.dispatch(x, tensors["ids"], tensors["weights"], group, capacity=24).rows,
        "dequantize": lambda rows: torch_ep.dequantize(rows).sin(),
    }

    def run(x):
        return steps["dequantize"](steps["dispatch"](steps["quantize"](x)))

    x = tensors["x"].requires_grad_()
    wanted = torch.autograd.grad(run(x).sum(), x)
    if compiled == "all":
        run = torch.compile(run, fullgraph=True)
    else:
        steps[compiled] = torch.compile(steps[compiled], fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(torch.autograd.grad(run(x).sum(), x), wanted)


@each_format
def test_quantize_and_dequantize_trace(kind):
    def round_trip(tensor):
        return torch_ep.dequantize(torch_ep.quantize(tensor, kind), torch.bfloat16)

    compiled = torch.compile(round_trip, fullgraph=True, backend="aot_eager", dynamic=False)
    for tensor in (torch.randn(3, 160), torch.randn(1, 130, 160)):
        assert torch.equal(compiled(tensor), round_trip(tensor))


class Model(torch.nn.Module):
    """Holds `down` as a checkpoint's bytes, and takes `gate_up` as an argument."""

    def __init__(self, group, down):
        super().__init__()
        self.group = group
        self.data, self.scales = map(torch.nn.Buffer, as_bytes(down))

    def forward(self, x, ids, weights, gate_up):
        y = torch_ep.mega_moe(x, ids, weights, gate_up, torch_ep.Quantized(self.data, self.scales), self.group)
        return routed_fp8(self.group, torch_ep.quantize(y, "fp8"), ids, weights, ids.numel())


def as_bytes(pair):
    return torch_ep.Quantized(*(part.view(torch.uint8) if part.element_size() == 1 else part for part in pair))


@pytest.mark.parametrize(("setup", "kind", "strict"), [(CPU, "fp8", False), (CPU, "mxfp4", True)])
def test_export_saves_and_loads(layer, strict):
    group, tensors = layer
    model, gate_up = Model(group, tensors["down"]), as_bytes(tensors["gate_up"])
    tokens = [tensors[key] for key in ("x", "ids", "weights")]
    shapes = [{0: torch.export.Dim.DYNAMIC}] * 3 + [torch_ep.Quantized(None, None)]
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, (*tokens, gate_up), dynamic_shapes=shapes, strict=strict), file)
    fewer = [tensor[:4] for tensor in tokens]
    assert torch.equal(torch.export.load(file).module()(*fewer, gate_up), model(*fewer, gate_up))


@pytest.mark.parametrize("setup", [GPU])
@each_format
def test_a_graph_replays_with_new_tokens_and_weights(layer, setup, kind):
    group, tensors = layer

    def run():
        x, weights = (tensors[key].detach().requires_grad_() for key in ("x", "weights"))
        y = _kit.forward(group, tensors | {"x": x, "weights": weights})
        z = routed_fp8(group, torch_ep.quantize(x, "fp8"), tensors["ids"], tensors["weights"], 24).detach()
        d_x, d_weights = torch.autograd.grad(y, (x, weights), tensors["grad"])
        return {"y": y.detach(), "z": z, "x": d_x, "weights": d_weights}

    replay = capture(run)
    for seed in (1, 2):
        for key, new in quantized(make(setup, kind, [9], seed=seed).local(0, "cuda"), kind).items():
            pairs = [(tensors[key], new)] if torch.is_tensor(new) else zip(tensors[key], new, strict=True)
            for target, source in pairs:
                target.view(torch.uint8).copy_(source.view(torch.uint8))
        _kit.assert_same_bits(_kit.to_cpu(replay()), _kit.to_cpu(run()))
