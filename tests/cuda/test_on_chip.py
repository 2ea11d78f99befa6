"""With narrow experts and many rows, a rank alone keeps its activations on chip. That changes no bit."""

from typing import NamedTuple

import pytest
import torch

import torch_ep
from tests.cuda._plans import forward_plan, launch_of, layer_of
from torch_ep.backends.cuda.plans import on_chip
from torch_ep.backends.cuda.topology import Topology
from torch_ep.ops import _groups

CLAMPED = torch_ep.SwiGLU(alpha=1.702, limit=1.3, up_offset=1.0)
# Each expert's rows. They end on both sides of a warp, of a warpgroup, of a block and of a cluster.
COUNTS = [1, 0, 17, 64, 65, 128, 129, 0, 193, 256, 257, 900]


class Layer(NamedTuple):
    hidden: int
    inner: int
    activation: object = torch_ep.SwiGLU()
    dtype: torch.dtype = torch.bfloat16
    transposed: bool = False
    bias: bool = False


LAYERS = {
    "two-sweeps": Layer(384, 256),
    "one-box": Layer(64, 8, bias=True),
    "ragged": Layer(192, 136, CLAMPED, torch.float16, bias=True),
    "transposed": Layer(320, 200, torch_ep.GeGLU(), transposed=True),
    "ungated": Layer(128, 168, torch_ep.ReLU2(), bias=True),
}


def tensors_of(layer, ids, experts):
    def normal(*shape, scale=1.0):
        return (scale * torch.randn(shape, device="cuda")).to(layer.dtype)

    hidden, width = layer.hidden, layer.inner * (1 + layer.activation.gated)
    matrices = [normal(experts, width, hidden, scale=hidden**-0.5), normal(experts, hidden, layer.inner, scale=0.1)]
    if layer.transposed:
        matrices = [matrix.mT.contiguous().mT for matrix in matrices]
    options = {"activation": layer.activation, "gate_up_bias": normal(experts, width) if layer.bias else None}
    return (normal(len(ids), 2 * hidden)[:, hidden:], ids, normal(*ids.shape), *matrices), options


def forward(monkeypatch, stays, tensors, **options):
    """y, and all that the call keeps for its backward, which includes the pre-activations."""
    asked, kept = [], []
    monkeypatch.setattr(on_chip, "_pays", lambda work: asked.append(work) or stays)
    monkeypatch.setattr(_groups.current.scope, "groupless", {})  # so that it plans anew
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        y = torch_ep.mega_moe(tensors[0].detach().requires_grad_(), *tensors[1:], **options)
    assert asked
    return y, *kept


def assert_same_bits(monkeypatch, tensors, **options):
    got, wanted = (forward(monkeypatch, stays, tensors, **options) for stays in (True, False))
    for one, other in zip(got, wanted, strict=True):
        assert torch.equal(one, other)
    return got


def ragged_ids():
    torch.manual_seed(0)
    ids = torch.arange(-1, len(COUNTS)).repeat_interleave(torch.tensor([30, *COUNTS]))
    return ids[torch.randperm(len(ids))].view(-1, 3).to("cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_the_same_bits_as_through_the_ring(monkeypatch, layer):
    ids = ragged_ids()
    tensors, options = tensors_of(layer, ids, len(COUNTS))
    results = assert_same_bits(monkeypatch, tensors, saved_rows=ids.numel(), **options)
    assert (ids.numel(), tensors[3].shape[1]) in [each.shape for each in results]


@pytest.mark.gpu
@pytest.mark.parametrize(("sms", "saved_rows"), [(1, 1000), (2, 0), (5, 75)], ids=str)
def test_on_few_sms_and_with_some_rows_saved(monkeypatch, sms, saved_rows):
    tensors, options = tensors_of(LAYERS["ragged"], ragged_ids(), len(COUNTS))
    headroom = torch.cuda.get_device_properties(tensors[0].device).multi_processor_count - sms
    assert_same_bits(monkeypatch, tensors, headroom=headroom, saved_rows=saved_rows, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "expert"), [(0, 0), (700, -1), (16, 3), (5000, 2)], ids=str)
def test_when_all_slots_choose_alike(monkeypatch, tokens, expert):
    torch.manual_seed(0)
    tensors, options = tensors_of(LAYERS["one-box"], torch.full((tokens, 2), expert, device="cuda"), 4)
    assert_same_bits(monkeypatch, tensors, **options)


@pytest.mark.parametrize(
    ("tokens", "ranks", "layer", "kernel"),
    [
        (24576, 1, {}, "forward_on_chip"),
        (8192, 1, {}, "forward"),
        (24576, 2, {}, "forward"),
        (24576, 1, {"intermediate": 264}, "forward"),
        (24576, 1, {"hidden": 1544}, "forward"),
        (24576, 1, {"hidden": 4096}, "forward"),
        (24576, 1, {"biases": True}, "forward"),
        (24576, 1, {"ranks": (8, 8)}, "forward"),
        (24576, 1, {"bits": 8}, "forward_fp8"),
    ],
    ids=str,
)
def test_the_plan_chooses_from_shapes(tokens, ranks, layer, kernel):
    sizes = {"experts": 128, "hidden": 1536, "intermediate": 256} | layer
    topology = Topology(ranks=ranks, local_experts=128, top_k=8, hidden=sizes["hidden"], max_tokens=tokens)
    plan = forward_plan(topology, layer_of(**sizes), tokens, 8)
    assert launch_of(plan, "forward").kernel == kernel
    assert ("activation_ring" in plan.buffers) == (kernel != "forward_on_chip")


@pytest.mark.parametrize("tokens", [1, 24576])
def test_either_kernel_is_compiled_with_the_other(tokens):
    plan = forward_plan(Topology(), layer_of(128, 1536, 256), tokens, 8)
    assert {"forward.cu", "forward_on_chip.cu"} <= {source.file for source, _ in plan.load_too}
