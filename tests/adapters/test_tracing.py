"""opcheck, Inductor, export, autocast and CUDA graphs with adapters, on one rank in this process."""

import io

import pytest
import torch

import torch_ep
from tests.adapters._layers import PARTS, backward, forward, leaves_of, loras, make, step
from tests.contract._kit import assert_same_bits
from tests.quantized._layers import MATRICES
from tests.quantized.test_tracing import CPU, GPU, Calls, each_device
from torch_ep.testing import capture

PER_TOKEN = ("x", "ids", "weights", "grad")


@pytest.fixture
def layer(setup, case):
    made = make(setup, case, [9], experts=2)
    with setup.group(made.problem, max_tokens=64) as group:
        yield group, made.local(0, setup.device), made.problem.options
        group.check()
    torch.compiler.reset()


@each_device
@pytest.mark.parametrize("case", ["gate_up_alone", "fp8"])
def test_opcheck(layer):
    group, tensors, options = layer
    with Calls() as calls:
        step(group, tensors, saved_rows=7, **options)
    for op in torch.ops.ep.mega_moe.default, torch.ops.ep._mega_moe_backward.default:
        trained = ("x", "expert_weights", "lora_a", "lora_b") if op is torch.ops.ep.mega_moe.default else ()
        args = [
            arg.detach().requires_grad_(each.name.endswith(trained)) if torch.is_tensor(arg) else arg
            for each, arg in zip(op._schema.arguments, calls.seen[op], strict=False)
        ]
        assert set(torch.library.opcheck(op, tuple(args)).values()) == {"SUCCESS"}


@each_device
@pytest.mark.parametrize("case", ["wide"])
def test_inductor_gives_eagers_bits_for_any_number_of_tokens(layer):
    group, tensors, options = layer
    compiled = torch.compile(forward, fullgraph=True, dynamic=True)
    for tokens, stance in (9, "default"), (5, "fail_on_recompile"):
        few = tensors | {key: tensors[key][:tokens].clone() for key in PER_TOKEN}
        with torch.compiler.set_stance(stance):
            assert_same_bits(step(group, few, layer=compiled, **options), step(group, few, **options))


@pytest.mark.parametrize(("setup", "case"), [(CPU, "plain")])
def test_a_compiled_call_sees_a_new_scale(layer):
    group, tensors, _ = layer

    def call(scale):
        adapter = torch_ep.LoRA(tensors["down_a"], tensors["down_b"], scale)
        given = (tensors[key] for key in ("x", "ids", "weights", "gate_up", "down"))
        return torch_ep.mega_moe(*given, group, down_lora=adapter)

    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    for scale in 0.5, 2.0, 3:
        assert torch.equal(compiled(scale), call(scale))


class Model(torch.nn.Module):
    """Holds one adapter, and takes the other as an argument."""

    def __init__(self, group, tensors):
        super().__init__()
        self.group = group
        self.own = torch.nn.ParameterList(tensors[key] for key in ("gate_up", "down", "down_a", "down_b"))

    def forward(self, x, ids, weights, adapter):
        gate_up, down, a, b = self.own
        adapters = {"gate_up_lora": torch_ep.LoRA(adapter.a, adapter.b, 0.7), "down_lora": torch_ep.LoRA(a, b, -1.5)}
        return torch_ep.mega_moe(x, ids, weights, gate_up, down, self.group, **adapters)


@pytest.mark.parametrize(("setup", "case", "strict"), [(CPU, "plain", False), (CPU, "plain", True)])
def test_export_saves_and_loads(layer, strict):
    group, tensors, _ = layer
    adapter, tokens = loras(tensors)["gate_up_lora"], [tensors[key] for key in PER_TOKEN[:3]]
    shapes = [{0: torch.export.Dim.DYNAMIC}] * 3 + [torch_ep.LoRA(None, None, None)]
    program = torch.export.export(Model(group, tensors), (*tokens, adapter), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, file := io.BytesIO())
    fewer = {key: tensors[key][:4] for key in PER_TOKEN[:3]}
    assert torch.equal(torch.export.load(file).module()(*fewer.values(), adapter), forward(group, tensors | fewer))


@pytest.mark.parametrize(("setup", "case"), [(CPU, "plain")])
def test_autocast_leaves_float32_adapters_their_gradients_unrounded(layer):
    group, tensors, _ = layer
    narrow = {key: tensors[key].bfloat16() for key in ("x", "grad", "gate_up", "down")}
    leaves = leaves_of(tensors | {"grad": narrow["grad"]}, MATRICES)
    with torch.autocast("cpu", torch.bfloat16):
        y = forward(group, leaves)
    got = backward(y, leaves)
    assert_same_bits(got | {"x": got["x"].bfloat16()}, step(group, tensors | narrow))
    assert not any(torch.equal(got[key], got[key].bfloat16().float()) for key in PARTS)


@pytest.mark.parametrize("setup", [GPU])
@pytest.mark.parametrize("case", ["plain", "fp8", "mxfp4"])
def test_a_graph_replays_with_new_tokens_and_adapters(layer, setup, case):
    group, tensors, options = layer
    replay = capture(lambda: step(group, tensors, **options))
    for seed in 1, 2:
        new = make(setup, case, [9], seed, experts=2).local(0, "cuda")
        for key in *PER_TOKEN, *PARTS:
            tensors[key].copy_(new[key])
        assert_same_bits(replay(), step(group, tensors, **options))
