"""Registration: opcheck, autograd, autocast and the profiler."""

import pytest
import torch
from torch.testing import assert_close

import torch_ep

ep = torch.ops.ep


def opcheck(op, *args, **kwargs):
    results = torch.library.opcheck(op, args, kwargs)
    assert len(results) == 4 and set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("tokens", [0, 5])
def test_opcheck_dispatch_and_combine(group, routing, tokens):
    x, ids, weights = routing(tokens)
    opcheck(ep._count, x, ids, weights, "g", 4, 2, 4)
    opcheck(ep.dispatch, x, ids, weights, "g", 4, 24, align=4)
    rows, row_weights, _, _, *handle = (tensor.detach() for tensor in ep.dispatch(x, ids, weights, "g", 4, 24))
    opcheck(ep.combine, rows.requires_grad_(), handle, "g", weights=row_weights.requires_grad_())
    opcheck(ep._dispatch_backward, rows, row_weights, handle, "g", 2)
    opcheck(ep._combine_backward, x, handle, "g", 2)


def test_opcheck_rail_barrier(group):
    opcheck(ep.rail_barrier, torch.empty(0), "g", 3)


def test_opcheck_mega_moe(group, routing, experts):
    opcheck(ep.mega_moe, *routing(5), *experts, anchor=torch.empty(0, requires_grad=True))
    gate, up, down = (torch.randn(4, *shape).mT.requires_grad_() for shape in [(16, 24), (16, 24), (24, 16)])
    biases = {
        "gate_up_bias": torch.randn(4, 48, requires_grad=True),
        "down_bias": torch.randn(4, 16, requires_grad=True),
    }
    opcheck(ep.mega_moe, *routing(5), gate, down, "g", saved_rows=3, up=up, **biases, alpha=1.7, limit=2.0)


@pytest.mark.parametrize(
    ("transposed", "needs"), [(False, [True, False] * 3), (True, [True] * 6), (False, [False] * 6)]
)
def test_opcheck_mega_moe_backward(group, routing, experts, transposed, needs):
    gate_up, down = (matrix.mT.contiguous().mT if transposed else matrix for matrix in experts)
    inputs = [tensor.detach() for tensor in (*routing(5), gate_up, down)]
    biases = {"gate_up_bias": torch.randn(4, 48), "down_bias": torch.randn(4, 16)}
    y, saved = ep.mega_moe(*inputs, "g", saved_rows=4, **biases)
    opcheck(ep._mega_moe_backward, y, saved, needs, *inputs, "g", saved_rows=4, **biases)


def test_dispatch_and_combine_gradients_are_the_derivatives(group, routing):
    x, ids, weights = routing(3, torch.float64)

    def layer(x, weights):
        routed = torch_ep.dispatch(x, ids, weights, group, capacity=16, align=2)
        return torch_ep.combine(routed.rows.sin(), routed.handle, group, weights=routed.weights)

    assert torch.autograd.gradcheck(layer, (x, weights.double()), fast_mode=True)


def test_nan_in_padding_reaches_no_gradient(group, routing):
    routed = torch_ep.dispatch(*routing(5), group, capacity=16)
    real = int(routed.offsets[-1])

    def gradients(padding):
        rows, weights = routed.rows.detach().clone(), routed.weights.detach().clone()
        rows[real:], weights[real:] = padding, padding
        y = torch_ep.combine(rows.requires_grad_(), routed.handle, group, weights=weights.requires_grad_())
        return torch.autograd.grad(y.sum(), [rows, weights])

    assert_close(gradients(torch.nan), gradients(0.0), rtol=0, atol=0)
    assert not any(gradient[real:].any() for gradient in gradients(torch.nan))


def test_combine_backward_rounds_once(group, routing):
    routed = torch_ep.dispatch(*routing(64, torch.bfloat16), group)
    y = torch_ep.combine(routed.rows, routed.handle, group, weights=routed.weights)
    grad = torch.randn_like(y)
    grad_rows, grad_weights = torch.autograd.grad(y, [routed.rows, routed.weights], grad)
    rows_of_grad = ep._combine_backward(grad, routed.handle, "g", 2).float()
    assert torch.equal(grad_rows, (rows_of_grad * routed.weights[:, None]).bfloat16())
    assert_close(grad_weights, (rows_of_grad.double() * routed.rows).sum(1).float())


@pytest.mark.parametrize("trained", [[0], [1], [0, 1]])
def test_a_pair_gets_the_halves_of_the_gradient(routing, experts, trained):
    inputs, (gate_up, down) = routing(5), experts
    (whole,) = torch.autograd.grad(torch_ep.mega_moe(*inputs, gate_up, down).sum(), gate_up)
    pair = [half.detach().clone().requires_grad_(index in trained) for index, half in enumerate(gate_up.chunk(2, 1))]
    torch_ep.mega_moe(*inputs, pair, down).sum().backward()
    for index, half in enumerate(pair):
        assert_close(half.grad, whole.chunk(2, 1)[index] if index in trained else None)


@pytest.mark.parametrize(("saved_rows", "kept"), [(None, 10), (0, 0), (3, 3)])
def test_mega_moe_keeps_only_its_inputs_and_saved_rows(routing, experts, saved_rows, kept):
    inputs, packed = (*routing(5), *experts), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: packed.append(tensor), lambda _: None):
        torch_ep.mega_moe(*inputs, saved_rows=saved_rows)
    pointers = {tensor.data_ptr() for tensor in inputs}
    assert [tensor.shape for tensor in packed if tensor.data_ptr() not in pointers] == [(kept, 48)]


def test_backward_runs_with_the_headroom_of_its_forward(group, routing, experts):
    seen = {}

    class Spy(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "ep":
                seen[op.name()] = args[[argument.name for argument in op._schema.arguments].index("headroom")]
            return op(*args, **(kwargs or {}))

    x, ids, weights = routing(5)
    routed = torch_ep.dispatch(x, ids, weights, group, headroom=5)
    x = torch_ep.combine(routed.rows, routed.handle, group, headroom=6)
    loss = torch_ep.mega_moe(x, ids, weights, *experts, group, headroom=7).sum()
    with Spy():
        loss.backward()
    assert seen == {"ep::_dispatch_backward": 5, "ep::_combine_backward": 6, "ep::_mega_moe_backward": 7}


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_autocast_is_the_op_on_cast_inputs(group, routing, experts, backend):
    (x, ids, weights), bias = routing(5), torch.randn(4, 16, requires_grad=True)
    leaves = [x, weights, *experts, bias]

    def layers(x, weights, gate_up, down, bias):
        routed = torch_ep.dispatch(x, ids, weights, group)
        y = torch_ep.combine(routed.rows, routed.handle, group, weights=routed.weights)
        return y, torch_ep.mega_moe(y, ids, weights, gate_up, down, group, down_bias=bias), routed.weights

    def gradients(outputs):
        return torch.autograd.grad(outputs[1].sum(), leaves)

    wanted = layers(*[leaf if leaf is weights else leaf.bfloat16() for leaf in leaves])
    with torch.autocast("cpu", torch.bfloat16):
        got = (torch.compile(layers, backend=backend, fullgraph=True) if backend else layers)(*leaves)
        got_gradients = gradients(got)
    assert [output.dtype for output in got] == [torch.bfloat16, torch.bfloat16, torch.float32]
    assert_close((got, got_gradients), (wanted, gradients(wanted)), rtol=0, atol=0)


def test_autocast_widens_router_weights_of_another_half_type_and_spares_float64(group, routing):
    x, ids, weights = routing(5)
    with torch.autocast("cpu", torch.bfloat16):
        half = torch_ep.dispatch(x.half(), ids, weights.half(), group)
        double = torch_ep.dispatch(x.double(), ids, weights.double(), group)
    assert (half.rows.dtype, half.weights.dtype) == (torch.bfloat16, torch.float32)
    assert (double.rows.dtype, double.weights.dtype) == (torch.float64, torch.float64)


def test_inference_mode_gives_the_same_bits(group, routing, experts):
    inputs = (*routing(5), *experts)
    with torch.inference_mode():
        y = torch_ep.mega_moe(*inputs, group, saved_rows=4)
    assert not y.requires_grad and torch.equal(y, torch_ep.mega_moe(*inputs, group))


def test_the_profiler_shows_each_op_under_its_own_name(group, routing, experts, trace):
    def step(x, ids, weights):
        routed = torch_ep.dispatch(x, ids.clamp(min=0), weights, group)
        torch_ep.rail_barrier(group)
        x = torch_ep.combine(routed.rows, routed.handle, group)
        torch_ep.mega_moe(x, ids, weights, *experts, group).sum().backward()

    assert trace(step, *routing(5))[1] == [
        "_count 5",
        "dispatch 5",
        "rail_barrier 0",
        "combine 10",
        "mega_moe 5",
        "_mega_moe_backward 5",
        "_combine_backward 5",
        "_dispatch_backward 10",
    ]


def test_an_activation_takes_integers_past_64_bits(routing, experts):
    inputs = *routing(5), *experts
    whole, real = (torch_ep.SwiGLU(*map(kind, (2, 10**20, 1))) for kind in (int, float))
    assert torch.equal(torch_ep.mega_moe(*inputs, activation=whole), torch_ep.mega_moe(*inputs, activation=real))
