"""What a backward pass asks of a back end: which gradients, and where they go."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import torch_ep
from torch_ep.backends.collective import Collective
from torch_ep.ops._sums import local_matrix
from torch_ep.testing import reference_moe


@pytest.fixture
def asked(monkeypatch):
    """For each backward: the names of the gradients that it needs, and its sums."""
    seen, backward = [], Collective.mega_moe_backward

    def noting(self, grad, x, ids, weights, experts, saved, needs, sums, call):
        seen.append(([name for name, needed in needs._asdict().items() if needed], sums))
        return backward(self, grad, x, ids, weights, experts, saved, needs, sums, call)

    monkeypatch.setattr(Collective, "mega_moe_backward", noting)
    return seen


def test_torchs_zero_bubble_backward_asks_for_each_gradient_once(group, routing, experts, asked):
    (x, ids, weights), matrices = routing(5), [torch.nn.Parameter(each.detach()) for each in experts]
    grad = torch.randn_like(x)
    wanted = torch.autograd.grad(torch_ep.mega_moe(x, ids, weights, *matrices, group), [x, weights, *matrices], grad)
    y = torch_ep.mega_moe(x, ids, weights, *matrices, group) * 1
    _owner = y.grad_fn  # Torch 2.11 would free the op's node between the passes. `parallelize` holds it too.
    _, groups = stage_backward_input([y], [grad], [x, weights], iter(matrices))
    stage_backward_weight(iter(matrices), groups)
    assert [needs for needs, _ in asked[1:]] == [["x", "weights"], ["gate_up", "down"]]
    assert_close([each.grad for each in (x, weights, *matrices)], list(wanted), rtol=0, atol=0)


def test_a_split_backward_repeats_only_the_product_that_both_passes_need(group, routing, experts):
    x, ids, weights = routing(64)
    y = torch_ep.mega_moe(x, ids, weights, *experts, group)
    mode, backward = FlopCounterMode(display=False), Collective.mega_moe_backward

    def counted(*args):
        with mode:
            return backward(*args)

    def products(*inputs):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Collective, "mega_moe_backward", counted)
            torch.autograd.grad(y.sum(), inputs, retain_graph=True)
        return mode.get_total_flops() / (2 * int((ids >= 0).sum()) * 16 * 24)

    assert (products(x, weights), products(*experts), products(x, weights, *experts)) == (3, 4, 6)


def wide(*matrices):
    leaves = [torch.nn.Parameter(each.detach().bfloat16()) for each in matrices]
    for leaf in leaves:
        leaf.grad_dtype = torch.float32
    return leaves


@pytest.fixture
def layer(group, routing):
    """The loss of one fixed batch."""
    x, ids, weights = routing(9, torch.bfloat16)
    return lambda gate_up, down: torch_ep.mega_moe(x, ids, weights, gate_up, down, group).sum()


def test_gradients_go_straight_into_grad_and_autograd_grad_leaves_it_alone(layer, experts, asked):
    leaves = wide(*experts)
    once = torch.autograd.grad(layer(*leaves), leaves)
    assert [leaf.grad for leaf in leaves] == [None, None]
    for _ in range(2):
        layer(*leaves).backward()
        assert [total.data_ptr() for total in asked[-1][1]] == [leaf.grad.data_ptr() for leaf in leaves]
    assert_close(torch.autograd.grad(layer(*leaves), leaves), once, rtol=0, atol=0)
    layer(*leaves).backward(inputs=leaves[1:])
    assert_close([leaf.grad for leaf in leaves], [2 * once[0], 3 * once[1]])


@pytest.mark.parametrize("kind", ["tensor", "node", "afterwards", "node afterwards"])
def test_hooks_see_what_they_always_do(layer, experts, kind):
    (gate_up, down), seen = wide(*experts), []
    (once,) = torch.autograd.grad(layer(gate_up, down), down)
    node = torch.autograd.graph.get_gradient_edge(down).node
    {
        "tensor": lambda: down.register_hook(lambda grad: seen.append(grad.clone())),
        "node": lambda: node.register_prehook(lambda grads: seen.append(grads[0].clone())),
        "afterwards": lambda: down.register_post_accumulate_grad_hook(lambda leaf: seen.append(leaf.grad.clone())),
        "node afterwards": lambda: node.register_hook(lambda *_: seen.append(down.grad.clone())),
    }[kind]()
    for _ in range(2):
        layer(gate_up, down).backward()
    assert_close([*seen, down.grad], [once, 2 * once if "afterwards" in kind else once, 2 * once])


@pytest.mark.parametrize("form", ["pair", "tied", "strided grad", "view", "compiled"])
def test_other_forms_accumulate_in_float32_too(layer, experts, form):
    gate_up, down = wide(*experts)
    once = torch.autograd.grad(layer(gate_up, down), [gate_up, down])
    halves, stored = wide(*gate_up.chunk(2, 1)), wide(gate_up.mT.contiguous())[0]
    if form == "strided grad":
        gate_up.grad = torch.zeros(4, 16, 48).mT
    loss, gradient = {
        "pair": (lambda: layer(halves, down), lambda: torch.cat([half.grad for half in halves], 1)),
        "tied": (lambda: (layer(gate_up, down) + layer(gate_up, down)) / 2, lambda: gate_up.grad),
        "view": (lambda: layer(stored.mT, down), lambda: stored.grad.mT),
        "compiled": (lambda: torch.compile(layer, backend="aot_eager")(gate_up, down), lambda: gate_up.grad),
    }.get(form, (lambda: layer(gate_up, down), lambda: gate_up.grad))
    for _ in range(2):
        loss().backward()
    rounding = {"rtol": 2**-7, "atol": 1e-4} if form in ("view", "compiled") else {}  # once for each micro-batch
    assert_close([gradient(), down.grad], [2 * each for each in once], **rounding)


@pytest.mark.parametrize("any_dtype", [False, True], ids=["grad_dtype=float32", "then grad_dtype=None"])
def test_gate_and_up_may_have_a_dimension_of_their_own(layer, experts, asked, any_dtype):
    leaves = wide(*experts)
    once = torch.autograd.grad(layer(*leaves), leaves)[0].unflatten(1, (2, -1))
    stacked, down = wide(experts[0].unflatten(1, (2, -1)), experts[1])
    for _ in range(2):
        layer(local_matrix(stacked), down).backward()
        assert asked[-1][1][0].data_ptr() == stacked.grad.data_ptr()
        if any_dtype:  # as FSDP leaves it between micro-batches
            stacked.grad_dtype = None
    assert_close(stacked.grad, 2 * once)
    [returned] = torch.autograd.grad(layer(local_matrix(stacked), down), [stacked])
    assert_close(returned.float(), once, rtol=2**-7, atol=1e-4)


def test_a_dtensor_accumulates_in_place_through_its_local_matrix(layer, experts, asked):
    leaves = wide(*experts)
    once = torch.autograd.grad(layer(*leaves), leaves)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1,))
        gate_up, down = wide(
            *(distribute_tensor(each.detach(), mesh, [Shard(0)]) for each in (experts[0].mT.contiguous(), experts[1]))
        )
        for _ in range(2):
            layer(local_matrix(gate_up, transposed=True), local_matrix(down)).backward()
        totals = [gate_up.grad.to_local().mT, down.grad.to_local()]
        assert [total.data_ptr() for total in asked[-1][1]] == [total.data_ptr() for total in totals]
        assert_close(totals, [2 * each for each in once])
        returned = torch.autograd.grad(layer(local_matrix(gate_up, True), local_matrix(down)), [gate_up, down])
        assert_close([each.to_local() for each in returned], [once[0].mT, once[1]])
    finally:
        dist.destroy_process_group()


def test_a_hook_on_a_local_matrix_gets_all_its_uses_unrounded(layer, experts):
    (gate_up, down), seen = wide(*experts), []
    (once,) = torch.autograd.grad(layer(gate_up, down), down)
    down.register_hook(seen.append)
    local = local_matrix(down)
    loss = layer(gate_up, local) + layer(gate_up, local) + local.sum()
    for _ in range(2):
        loss.backward(retain_graph=True)
    assert_close([*seen, down.grad / 2], [2 * once + 1] * 3)


def test_a_float32_parameter_that_is_cast_adds_later_micro_batches_in_place(layer, experts, asked):
    leaves, masters = wide(*experts), [torch.nn.Parameter(each.detach()) for each in experts]
    once = torch.autograd.grad(layer(*leaves), leaves)
    for _ in range(3):
        layer(*(local_matrix(each, dtype=torch.bfloat16) for each in masters)).backward()
    assert [total.data_ptr() for total in asked[-1][1]] == [each.grad.data_ptr() for each in masters]
    assert_close([each.grad for each in masters], [each.bfloat16() + 2 * each for each in once])


@pytest.mark.parametrize("leading", [(), (2, 3), (2, 0, 3)])
@pytest.mark.parametrize("flat", [False, True])
def test_tokens_of_any_leading_shape(group, routing, experts, leading, flat):
    x, ids, weights = routing(torch.Size(leading).numel())
    inputs = x.view(*leading, 16), *(each if flat else each.view(*leading, 2) for each in (ids, weights))
    y, wanted = torch_ep.mega_moe(*inputs, *experts, group), reference_moe(*inputs, *experts)
    y += 1  # in place, as models with shared experts do
    assert_close(y, wanted.float() + 1)
    assert_close(*(torch.autograd.grad(each.sum(), [x, weights, *experts]) for each in (y, wanted)))
