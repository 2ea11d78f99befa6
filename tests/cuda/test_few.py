"""A rank alone lays out few slots in one kernel, and few rows have main loops of their own. No bit depends on that."""

import pytest
import torch
import torch.nn.functional as F

import torch_ep
from torch_ep.backends.cuda.run import trace_sms
from torch_ep.backends.cuda.runtime.structs import C
from torch_ep.cli._layers import Shape, random_layer

pytestmark = pytest.mark.gpu

CUDA = torch.device("cuda")
FORMATS = ["16 bits", "fp8", "mxfp4", "mxfp4+fp8"]


def _experts(layer, name):
    if name == "16 bits":
        return layer[3:], {}
    kind, _, rows = name.partition("+")
    return [torch_ep.quantize(matrices, kind) for matrices in layer[3:]], {"fp8_activations": bool(rows)}


def _among_many(layer, matrices, **options):
    """The layer's output from a call that has too many slots for `plan_few`. The added tokens have no expert."""
    x, ids, weights = layer[:3]
    more = (0, 0, 0, C.kFewSlots // ids.shape[1])
    with trace_sms() as trace:
        y = torch_ep.mega_moe(F.pad(x, more), F.pad(ids, more, value=-1), F.pad(weights, more), *matrices, **options)
    assert "ep_sort" in dict(trace)
    return y[: len(x)]


def assert_same_bits_among_few_tokens(shape, name, counts, dtype=torch.bfloat16, device=CUDA):
    layer = random_layer(shape, device, dtype)
    layer.ids[2, 0] = layer.ids[5] = -1
    matrices, options = _experts(layer, name)
    among_all = _among_many(layer, matrices, **options)
    assert among_all.float().square().mean() > 1e-3
    for count in counts:
        y = torch_ep.mega_moe(*(each[:count] for each in layer[:3]), *matrices, **options)
        assert torch.equal(y, among_all[:count]), count


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [(Shape(600, 2048, 768, 4, 2), torch.bfloat16), (Shape(600, 416, 160, 4, 2), torch.float16)],
    ids=["whole tiles", "ragged"],
)
def test_a_tokens_bits_do_not_depend_on_the_path(name, shape, dtype):
    assert_same_bits_among_few_tokens(shape, name, [0, 1, 7, 30, 40, 64, 90, 192, 193, 512, 513], dtype)


@pytest.mark.parametrize(
    ("experts", "tokens", "few"), [(1024, 1024, True), (1025, 64, False), (8, 129, True), (8, 1025, False)]
)
def test_either_side_of_the_limits(experts, tokens, few):
    layer = random_layer(Shape(tokens, 128, 64, experts, 8), CUDA)
    with trace_sms() as trace:
        y = torch_ep.mega_moe(*layer)
    assert ("ep_plan_few" in dict(trace)) == few
    assert torch.equal(y, _among_many(layer, layer[3:]))


@pytest.mark.parametrize("name", ["16 bits", "fp8"])
@pytest.mark.parametrize("intermediate", [64, 1536], ids=["short windows", "long windows"])
@pytest.mark.parametrize("share", [1.0, 0.6])
def test_one_expert_gets_most_of_the_slots(name, intermediate, share):
    layer = random_layer(Shape(C.kFewSlots // 2, 128, intermediate, 5, 2), CUDA)
    layer.ids[: int(share * len(layer.ids))] = 3
    matrices, options = _experts(layer, name)
    with trace_sms() as trace:
        y = torch_ep.mega_moe(*layer[:3], *matrices, **options)
    assert "ep_plan_few" in dict(trace)
    assert torch.equal(y, _among_many(layer, matrices, **options))


@pytest.mark.parametrize("name", ["16 bits", "fp8"])
@pytest.mark.parametrize(("stray", "tokens"), [(4, 9), (-2, 9), (2**32 + 1, 9), (4, 600), (4, 4200)])
def test_a_bad_id_spoils_one_call_with_no_group(name, stray, tokens):
    layer = random_layer(Shape(tokens, 416, 160, 4, 2), CUDA, torch.float16)
    matrices, options = _experts(layer, name)
    bad = layer.ids.clone()
    bad[-6, 1] = stray
    right = torch_ep.mega_moe(*layer[:3], *matrices, **options)
    assert torch_ep.mega_moe(layer.x, bad, layer.weights, *matrices, **options).isnan().all()
    with pytest.raises(torch_ep.RoutingError, match=str(stray)):
        torch_ep.mega_moe(*layer[:3], *matrices, **options)
    assert torch.equal(torch_ep.mega_moe(*layer[:3], *matrices, **options), right)


def test_a_group_of_one_counts_its_rows():
    layer = random_layer(Shape(20, 128, 64, 8, 2), CUDA)
    layer.ids[0] = -1
    with torch.no_grad(), torch_ep.ExpertGroup(num_experts=8, top_k=2, hidden=128, max_tokens=20) as group:
        with trace_sms() as trace:
            for _ in range(2):
                torch_ep.mega_moe(*layer, group)
        assert "ep_plan_few" in dict(trace)
        assert torch.equal(group.expert_load, 2 * layer.ids[1:].flatten().bincount(minlength=8))
        assert int(group.computed_rows) == 2 * 38


@pytest.mark.parametrize("name", FORMATS[1:])
def test_no_stage_is_overwritten_while_a_warp_still_reads_it(name):
    """That showed only with lines this long, about 16 rows for each expert, and in about one call of two."""
    layer = random_layer(Shape(2048, 7168, 2048, 32, 8), CUDA)
    matrices, options = _experts(layer, name)
    among_all = torch_ep.mega_moe(*layer[:3], *matrices, **options)
    for count in [48, 64, 96] * 30:
        y = torch_ep.mega_moe(*(each[:count] for each in layer[:3]), *matrices, **options)
        assert torch.equal(y, among_all[:count]), count
