"""`mega_moe` under the type checker that torchtitan's `debug.spmd_typechecking` switches on."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

import torch_ep

spmd = pytest.importorskip("spmd_types")
checker = pytest.importorskip("spmd_types.checker")


def typed_call(rank, leading, x_type, routing_type):
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))
    axis = mesh.get_group()
    torch.manual_seed(rank)
    x = torch.randn(*leading, 16, requires_grad=True)
    weights, ids = torch.rand(*leading, 4).topk(2)
    matrices = torch.randn(2, 16, 16), torch.randn(2, 16, 8)
    with torch_ep.ExpertGroup(num_experts=4, top_k=2, hidden=16, max_tokens=8, device="cpu") as group:
        expected = torch_ep.mega_moe(x, ids, weights, *matrices, group)
        with spmd.set_current_mesh(mesh), checker.typecheck(local=False):
            for tensor, kind in (x, x_type), (ids, routing_type), (weights, routing_type):
                spmd.assert_type(tensor, {axis: kind})
            try:
                y = torch_ep.mega_moe(x, ids, weights, *matrices, group)
            except spmd.SpmdTypeError:
                return "refused"
            spmd.assert_type(y, {axis: x_type})
            with pytest.raises(spmd.SpmdTypeError):  # An untyped tensor would take this type.
                spmd.assert_type(y, {axis: spmd.S(len(leading))})
    assert torch.equal(y, expected)
    return "typed like x"


@pytest.mark.parametrize(
    ("leading", "x_type", "routing_type", "outcome"),
    [
        ((6,), spmd.S(0), spmd.S(0), "typed like x"),
        ((2, 3), spmd.S(0), spmd.S(0), "typed like x"),
        ((2, 3), spmd.S(1), spmd.S(1), "typed like x"),
        ((6,), spmd.S(1), spmd.S(0), "refused"),
        ((6,), spmd.P, spmd.R, "refused"),
    ],
    ids=["tokens", "batches", "sequences", "a split hidden size", "partial sums"],
)
def test_the_result_has_the_type_of_the_tokens(ranks, leading, x_type, routing_type, outcome):
    assert ranks(typed_call, 2, leading, x_type, routing_type) == [outcome] * 2
