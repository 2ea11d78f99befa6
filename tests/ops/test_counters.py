"""`expert_load` and `computed_rows` count each slot once, and a compiler knows when they change."""

import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torch_ep


def slots(ids):
    return torch.bincount(ids[ids >= 0], minlength=4)


def test_a_compiled_step_zeroes_and_reads_them_as_an_eager_one_does(group, routing, experts):
    held = group.expert_load

    def step(x, ids, weights):
        torch_ep.dispatch(x, ids, weights, group, capacity=10)
        earlier = held.clone()
        held.zero_()
        group.computed_rows.zero_()
        y = torch_ep.mega_moe(x, ids, weights, *experts, group)
        load, computed = group.expert_load.clone(), group.computed_rows.clone()
        torch_ep.dispatch(x, ids, weights, group, capacity=10)
        return y, earlier, load, computed

    for function in step, torch.compile(step, fullgraph=True):
        for x, ids, weights in routing(5), routing(5):
            before = held.clone()
            y, earlier, load, computed = function(x, ids, weights)
            y.sum().backward()
            once = slots(ids)
            assert [each.tolist() for each in (earlier, load, held)] == torch.stack(
                [before + once, once, 2 * once]
            ).tolist()
            assert (computed, group.computed_rows) == (once.sum(), 2 * once.sum())


@pytest.mark.parametrize("compiled", ["no", "inside", "outside"])
@pytest.mark.parametrize("kind", ["plain", "reentrant", "selective"])
def test_a_checkpoint_counts_each_slot_once(group, routing, experts, kind, compiled):
    options = {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, torch_ep.checkpoint_policy)

    def layers(x, ids, weights):
        routed = torch_ep.dispatch(x, ids, weights, group, capacity=10)
        return torch_ep.mega_moe(
            torch_ep.combine(routed.rows, routed.handle, group), ids, weights, *experts, group
        ).sin()

    def maybe(function, where):
        # Only Inductor's code can run under a selective checkpoint.
        backend = "inductor" if (kind, where) == ("selective", "inside") else "aot_eager"
        return torch.compile(function, backend=backend) if compiled == where else function

    inner, (x, ids, weights) = maybe(layers, "inside"), routing(5)
    maybe(lambda *inputs: checkpoint(inner, *inputs, **options), "outside")(x, ids, weights).sum().backward()
    assert torch.equal(group.expert_load, 2 * slots(ids)) and group.computed_rows == 2 * slots(ids).sum()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_compiled_function_follows_the_name_to_its_heir(device):
    """On the GPU it replays a CUDA graph, which must be recorded anew."""
    shapes = (33, 128), (33, 2), (4, 128, 128), (4, 128, 64)
    x, weights, gate_up, down = (torch.randn(shape, device=device).bfloat16() / 8 for shape in shapes)
    ids, counter = torch.randint(4, (33, 2), device=device), CompileCounterWithBackend("aot_eager")

    def layer(group, ids):
        return torch_ep.mega_moe(x, ids, weights, gate_up, down, group)

    settings = {"mode": "reduce-overhead"} if device == "cuda" else {"backend": counter}
    compiled, wanted = torch.compile(layer, fullgraph=True, **settings), layer(None, ids)
    for _ in range(2):
        with torch_ep.ExpertGroup(num_experts=4, top_k=2, hidden=128, max_tokens=64, device=device, name="g") as group:
            with torch._inductor.config.patch({"triton.cudagraph_or_error": True}):
                for _ in range(4):
                    torch.compiler.cudagraph_mark_step_begin()
                    assert torch.equal(compiled(group, ids), wanted)
            assert torch.equal(group.expert_load, 4 * slots(ids))
            torch.compiler.cudagraph_mark_step_begin()
            compiled(group, ids + 4)
            with pytest.raises(torch_ep.RoutingError):
                group.check()
    assert device == "cuda" or counter.frame_count == 1
