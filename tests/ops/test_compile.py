# ruff: noqa: E501
"""`torch.compile`: the traced graphs, and Inductor with dynamic T."""

import pytest
import torch
from expecttest import assert_expected_inline
from torch._dynamo.testing import AotEagerAndRecordGraphs, CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_ep


def layers(group, exact):
    def model(x, ids, weights, gate_up, down):
        routed = torch_ep.dispatch(x, ids, weights, group, capacity=None if exact else ids.numel() + 12, align=4)
        torch_ep.rail_barrier(group, tag=1)
        x = torch_ep.combine(routed.rows, routed.handle, group, weights=routed.weights, headroom=8)
        return torch_ep.mega_moe(x, ids, weights, gate_up, down, group)

    return model


def step(function, *inputs):
    y = function(*inputs)
    return y, torch.autograd.grad(y, [tensor for tensor in inputs if tensor.requires_grad], torch.ones_like(y))


def chain(graph):
    """The ordered ops with their settings. Each must take the token of the one before."""
    lines, previous = [], None
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects):
        token, op, *args = node.args
        assert token.op == "placeholder" if previous is None else token.args == (previous, 0)
        shown = torch.fx.map_arg(args, lambda arg: list(getattr(arg.meta["val"], "shape", ["serial"])))
        pairs = zip(op._schema.arguments, shown, strict=False)
        given = [value for formal, value in pairs if not formal.has_default_value() or value != formal.default_value]
        lines.append(f"{op.name()}({str(given)[1:-1]})".replace("['serial']", "serial"))
        previous = node
    return "\n".join(lines)


def test_traced_graphs(group, routing, experts):
    backend = AotEagerAndRecordGraphs()
    step(torch.compile(layers(group, exact=False), backend=backend, fullgraph=True), *routing(5), *experts)
    (forward,), (backward,) = backend.fw_graphs, backend.bw_graphs
    assert_expected_inline(
        chain(forward),
        """\
ep::dispatch([5, 16], [5, 2], [5, 2], 'g', 4, 22, 4, serial)
ep::_take_counts([5, 2], 'g', 4)
ep::rail_barrier([0], 'g', 1, serial)
ep::combine([22, 16], [[22], [5, 2]], 'g', 8, [22], serial)
ep::mega_moe([5, 16], [5, 2], [5, 2], [4, 48, 16], [4, 16, 24], 'g', 10, serial)
ep::_take_counts([5, 2], 'g', 4)""",
    )
    assert_expected_inline(
        chain(backward),
        """\
ep::_mega_moe_backward([5, 16], [10, 48], [True, True, True, True, False, False, False, False, False, False], [5, 16], [5, 2], [5, 2], [4, 48, 16], [4, 16, 24], 'g', 10, serial)
ep::_combine_backward([5, 16], [[22], [5, 2]], 'g', 8, serial)
ep::_dispatch_backward([22, 16], [22], [[22], [5, 2]], 'g', 2, serial)""",
    )


def test_inductor_serves_50_token_counts_with_three_graphs(group, routing, experts):
    model, counter = layers(group, exact=False), CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    for tokens in [7, *range(49, -1, -1)]:
        inputs = (*routing(tokens), *experts)
        assert_close(step(compiled, *inputs), step(model, *inputs))
    assert counter.frame_count <= 3


def test_inductor_with_an_exact_capacity(group, routing, experts):
    model, counter = layers(group, exact=True), CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    for tokens, routed in [(7, True), (30, True), (5, False)]:
        x, ids, weights = routing(tokens)
        inputs = x, ids if routed else torch.full_like(ids, -1), weights, *experts
        assert_close(step(compiled, *inputs), step(model, *inputs))
    assert counter.frame_count == 1


def test_inductor_with_no_group_and_every_option(routing):
    def model(x, ids, weights, gate, up, down, gate_up_bias, down_bias):
        options = {"gate_up_bias": gate_up_bias, "down_bias": down_bias, "saved_rows": len(x)}
        return torch_ep.mega_moe(x, ids, weights, (gate.mT, up.mT), down.mT, activation=torch_ep.GeGLU(), **options)

    shapes = [(4, 16, 24), (4, 16, 24), (4, 24, 16), (4, 48), (4, 16)]
    inputs = (*routing(5), *(torch.randn(shape, requires_grad=True) for shape in shapes))
    assert_close(step(torch.compile(model, fullgraph=True), *inputs), step(model, *inputs), rtol=0, atol=0)


def test_an_activation_from_outside_the_graph(routing, experts):
    """With `dynamic=True` Dynamo makes its floats symbolic, and the op needs numbers."""

    def model(activation, x, *rest):
        for _ in range(2):
            x = checkpoint(lambda x: torch_ep.mega_moe(x, *rest, activation=activation), x, use_reentrant=False)
        return x

    compiled, inputs = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True), (*routing(5), *experts)
    for activation in [torch_ep.SwiGLU(1.702, 0.5, 1.0), torch_ep.SwiGLU(1.702, 0.25, 1.0)]:
        assert torch.equal(compiled(activation, *inputs), model(activation, *inputs))


@pytest.mark.parametrize("backend", [None, "inductor"])
def test_a_rank_that_needs_no_gradient_still_runs_backward(group, routing, experts, trace, backend):
    group.world_size = 2  # All that the wrappers know of peers.

    def model(x, ids, weights, gate_up, down):
        routed = torch_ep.dispatch(x, ids, weights, group, capacity=12)
        x = torch_ep.combine(routed.rows, routed.handle, group)
        return torch_ep.mega_moe(x, ids, weights, gate_up, down, group)

    model = torch.compile(model, backend=backend, fullgraph=True) if backend else model
    frozen = [tensor.detach() for tensor in (*routing(5), *experts)]
    model(*frozen).sum().backward()
    calls = trace(model(*frozen).sum().backward)[1]
    assert calls == ["_mega_moe_backward 5", "_combine_backward 5", "_dispatch_backward 12"]


def test_an_activation_made_inside_the_graph(routing, experts):
    def model(alpha, limit, *inputs):
        return torch_ep.mega_moe(*inputs, activation=torch_ep.SwiGLU(alpha, limit))

    compiled, inputs = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True), (*routing(5), *experts)
    for settings in [(1.0, None), (1.5, None), (1.0, 0.5), (2, 1)]:
        assert torch.equal(compiled(*settings, *inputs), model(*settings, *inputs))


def test_dynamo_stays_out_of_an_op_that_runs_eagerly(group, routing, experts):
    @torch.compiler.disable(recursive=False)
    def eager(*inputs):
        return torch.ops.ep.mega_moe(*inputs, "g")[0]

    counter, inputs = CompileCounterWithBackend("eager"), (*routing(5), *experts)
    assert torch.equal(torch.compile(lambda: eager(*inputs), backend=counter)(), torch_ep.mega_moe(*inputs))
    assert counter.frame_count == 0


def test_an_exact_capacity_without_fullgraph(group, routing, experts):
    model, inputs = layers(group, exact=True), (*routing(5), *experts)
    assert_close(step(torch.compile(model, backend="aot_eager"), *inputs), step(model, *inputs))


@pytest.mark.gpu
def test_autocast_and_the_anchor_under_cuda_graphs():
    """The anchor lives on the CPU, and that must not stop a capture."""
    shapes = [(33, 128), (33, 2), (4, 128, 128), (4, 128, 64)]
    x, weights, gate_up, down = (torch.randn(shape, device="cuda").div(8).requires_grad_() for shape in shapes)
    inputs = x, torch.randint(4, (33, 2), device="cuda"), weights, gate_up, down
    with torch_ep.ExpertGroup(num_experts=4, top_k=2, hidden=128, max_tokens=64, backend="cuda") as group:
        group.world_size = 2  # All that the wrappers know of peers.

        def model(*inputs):
            with torch.autocast("cuda", torch.bfloat16):
                return torch_ep.mega_moe(*inputs, group)

        wanted, compiled = step(model, *inputs), torch.compile(model, mode="reduce-overhead", fullgraph=True)
        assert wanted[0].dtype == torch.bfloat16
        with torch._inductor.config.patch({"triton.cudagraph_or_error": True}):
            for _ in range(3):
                torch.compiler.cudagraph_mark_step_begin()
                assert_close(step(compiled, *inputs), wanted, rtol=0, atol=0)
        group.check()


@pytest.mark.parametrize("op", ["routed", "fused"])
def test_a_compiled_backward_does_not_run_on_the_heir_of_its_groups_name(group, routing, experts, op):
    def model(x, ids, weights):
        if op == "fused":
            return torch_ep.mega_moe(x, ids, weights, *experts, group)
        routed = torch_ep.dispatch(x, ids, weights, group, capacity=10)
        return torch_ep.combine(routed.rows, routed.handle, group)

    y = torch.compile(model, backend="aot_eager", fullgraph=True)(*routing(5))
    group.close()
    heir = torch_ep.ExpertGroup(num_experts=4, top_k=2, hidden=16, max_tokens=8, device="cpu", name="g")
    with heir, pytest.raises(ValueError, match="group 'g' is closed"):
        y.sum().backward()
