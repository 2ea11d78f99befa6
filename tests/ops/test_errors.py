"""Arguments that are wrong on their face: the texts, and that nothing was launched."""

import subprocess
import sys

import pytest
import torch
from expecttest import assert_expected_inline
from torch._dynamo.testing import CompileCounter

import torch_ep

ep = torch.ops.ep


def refusals(function, good, *changes):
    """One line for each change to the good arguments: the error that it gets."""
    lines = []
    for change in changes:
        with pytest.raises((TypeError, ValueError)) as caught:
            function(**{**good, **change})
        lines.append(f"{caught.type.__name__}: {caught.value}")
    return "\n".join(lines)


def wrong_routing(x, ids, weights):
    return [
        {"x": x[0, 0]},
        {"x": x.long()},
        {"x": x[:, :12]},
        {"x": [1.0]},
        {"expert_ids": ids[:, 0]},
        {"expert_ids": ids[:4]},
        {"expert_ids": ids.float()},
        {"expert_ids": ids.repeat(1, 17), "expert_weights": weights.repeat(1, 17)},
        {"expert_weights": weights[:, :1]},
        {"expert_weights": weights.half()},
        {"headroom": -1},
        {"headroom": 0.5},
        {"group": "g"},
        {"tag": "first"},
        {"tag": 2**63},
    ]


@pytest.fixture(params=["cpu", "meta"])
def device(request, group):
    """The real op and the fake must say the same."""
    yield request.param
    group.check()
    assert group.expert_load.sum() == 0


def test_dispatch(group, routing, device):
    x, ids, weights = (tensor.to(device) for tensor in routing(5))
    good = {"x": x, "expert_ids": ids, "expert_weights": weights, "group": group, "capacity": 10}
    changes = [{"capacity": -1}, {"capacity": 2**31}, {"capacity": 10.0}, {"align": 0}]
    assert_expected_inline(
        refusals(torch_ep.dispatch, good, *wrong_routing(x, ids, weights), *changes),
        """\
ValueError: dispatch: x must be [T, H], got []
TypeError: dispatch: x must be torch.bfloat16 or torch.float16 or torch.float32 or torch.float64, got torch.int64
ValueError: dispatch: x is [T, H] = [5, 12], but H must be a positive multiple of 8
TypeError: dispatch: x must be of type Tensor or Quantized, got list
ValueError: dispatch: expert_ids must be [T, K], got [5]
ValueError: dispatch: expert_ids must be [T, K] = [5, 2], got [4, 2]
TypeError: dispatch: expert_ids must be torch.int64 or torch.int32, got torch.float32
ValueError: dispatch: K, the width of expert_ids, must be from 1 to 32, got 34
ValueError: dispatch: expert_weights must be [T, K] = [5, 2], got [5, 1]
TypeError: dispatch: expert_weights must be torch.float32, got torch.float16
ValueError: dispatch: headroom must be from 0 to 2147483647, got -1
TypeError: dispatch: headroom must be of type int, got float
TypeError: dispatch: group must be of type ExpertGroup, got str
TypeError: dispatch: tag must be of type int, got str
ValueError: dispatch: tag must fit an int64, got 9223372036854775808
ValueError: dispatch: capacity must be from 0 to 2147483647, got -1
ValueError: dispatch: capacity must be from 0 to 2147483647, got 2147483648
TypeError: dispatch: capacity must be of type int, got float
ValueError: dispatch: align must be from 1 to 536870911, got 0""",
    )


def test_an_exact_dispatch_is_refused_before_it_counts(group, routing, trace):
    x, ids, weights = routing(5)
    good = {"x": x, "expert_ids": ids, "expert_weights": weights, "group": group}
    text, calls = trace(refusals, torch_ep.dispatch, good, {"x": x[:, :8]}, {"expert_weights": weights[:4]})
    assert calls == ["_count 5", "_count 5"]
    assert_expected_inline(
        text + "\n" + refusals(torch_ep.dispatch, good, {"x": x.to("meta")}),
        """\
ValueError: dispatch: x has H = 8, but group 'g' has hidden=16
ValueError: dispatch: expert_weights must be [T, K] = [5, 2], got [4, 2]
ValueError: dispatch: capacity must be an integer on the meta device, which has no ids to count""",
    )


def test_combine(group, device):
    rows = torch.zeros(10, 16, device=device)
    origins, slots = (torch.full(shape, -1, dtype=torch.int32, device=device) for shape in [(10,), (5, 2)])
    text = refusals(
        torch_ep.combine,
        {"rows": rows, "handle": (origins, slots), "group": group},
        {"rows": rows[:9]},
        {"rows": rows[0]},
        {"rows": rows.int()},
        {"handle": (origins,)},
        {"handle": (slots, origins)},
        {"handle": (origins, slots.long())},
        {"handle": origins},
        {"handle": torch_ep.Routed(rows, rows, rows, rows, (origins, slots))},
        {"weights": torch.ones(5, 2, device=device)},
        {"weights": torch.ones(10, dtype=torch.float16, device=device)},
        {"weights": 1.0},
        {"headroom": -2},
        {"group": None},
    )
    assert_expected_inline(
        text,
        """\
ValueError: combine: rows has 9 rows, but the dispatch of this handle gave 10
ValueError: combine: rows must be [N, H], got [16]
TypeError: combine: rows must be torch.bfloat16 or torch.float16 or torch.float32 or torch.float64, got torch.int32
ValueError: combine: handle must be what dispatch returned, [N] and [T, K], got [[10]]
ValueError: combine: handle must be what dispatch returned, [N] and [T, K], got [[5, 2], [10]]
TypeError: combine: handle[1] must be torch.int32, got torch.int64
TypeError: combine: handle must be routed.handle, a tuple of tensors, got Tensor
TypeError: combine: handle must be routed.handle, a tuple of tensors, got Routed
ValueError: combine: weights must be [N] = [10], got [5, 2]
TypeError: combine: weights must be torch.float32, got torch.float16
TypeError: combine: weights must be of type Tensor, got float
ValueError: combine: headroom must be from 0 to 2147483647, got -2
TypeError: combine: group must be of type ExpertGroup, got NoneType""",
    )


def test_mega_moe(group, routing, experts, device):
    x, ids, weights, gate_up, down = (tensor.to(device) for tensor in (*routing(5), *experts))
    gate, up = gate_up.chunk(2, 1)
    text = refusals(
        torch_ep.mega_moe,
        {"x": x, "expert_ids": ids, "expert_weights": weights, "gate_up": gate_up, "down": down, "group": group},
        *wrong_routing(x, ids, weights),
        {"gate_up": gate_up.mT},
        {"gate_up": gate_up[:2]},
        {"gate_up": gate_up.bfloat16()},
        {"gate_up": (gate, up[:, :8])},
        {"gate_up": (gate, None)},
        {"gate_up": (gate, up, up)},
        {"gate_up": (gate, up), "interleaved": True},
        {"down": down[0]},
        {"down": down.mT},
        {"x": x[:, :8]},
        {"gate_up": gate_up[:, :40], "down": down[..., :20]},
        {"gate_up": gate_up[:0], "down": down[:0]},
        {"gate_up_bias": gate[..., 0]},
        {"down_bias": down[..., 0].double()},
        {"saved_rows": -1},
        {"activation": "silu"},
        {"activation": torch_ep.ReLU2()},
        {"activation": torch_ep.ReLU2(), "gate_up": (gate, up)},
        {"activation": torch_ep.ReLU2(), "gate_up": up, "interleaved": True},
        {"activation": torch_ep.ReLU2(), "gate_up": up, "gate_up_bias": gate_up[..., 0]},
        {"x": x[None], "expert_ids": ids[:, None]},
    )
    assert_expected_inline(
        text,
        """\
ValueError: mega_moe: x must be [T, H], got []
TypeError: mega_moe: x must be torch.bfloat16 or torch.float16 or torch.float32 or torch.float64, got torch.int64
ValueError: mega_moe: x is [T, H] = [5, 12], but H must be a positive multiple of 8
TypeError: mega_moe: x must be of type Tensor, got list
ValueError: mega_moe: expert_ids must be [T, K], got [5]
ValueError: mega_moe: expert_ids must be [T, K] = [5, 2], got [4, 2]
TypeError: mega_moe: expert_ids must be torch.int64 or torch.int32, got torch.float32
ValueError: mega_moe: K, the width of expert_ids, must be from 1 to 32, got 34
ValueError: mega_moe: expert_weights must be [T, K] = [5, 2], got [5, 1]
TypeError: mega_moe: expert_weights must be torch.float32, got torch.float16
ValueError: mega_moe: headroom must be from 0 to 2147483647, got -1
TypeError: mega_moe: headroom must be of type int, got float
TypeError: mega_moe: group must be of type ExpertGroup, got str
TypeError: mega_moe: tag must be of type int, got str
ValueError: mega_moe: tag must fit an int64, got 9223372036854775808
ValueError: mega_moe: gate_up must be [L, 2I, H] = [4, 48, 16], got [4, 16, 48]
ValueError: mega_moe: gate_up must be [L, 2I, H] = [4, 48, 16], got [2, 48, 16]
TypeError: mega_moe: gate_up must be torch.float32, got torch.bfloat16
ValueError: mega_moe: up must be [L, I, H] = [4, 24, 16], got [4, 8, 16]
TypeError: mega_moe: up must be of type Tensor, got NoneType
ValueError: mega_moe: gate_up must be one tensor or a (gate, up) pair, got 3 items
ValueError: mega_moe: interleaved=True needs gate_up as one tensor, got a (gate, up) pair
ValueError: mega_moe: down must be [L, H, I], got [16, 24]
ValueError: mega_moe: x has H = 16, but down is [L, H, I] = [4, 24, 16]; if it is stored transposed, pass its .mT
ValueError: mega_moe: x has H = 8, but down is [L, H, I] = [4, 16, 24]
ValueError: mega_moe: down is [L, H, I] = [4, 16, 20], but I must be a positive multiple of 8
ValueError: mega_moe: L, the number of experts in down, must be from 1 to 8192, got 0
ValueError: mega_moe: gate_up_bias must be [L, 2I] = [4, 48], got [4, 24]
TypeError: mega_moe: down_bias must be torch.float32, got torch.float64
ValueError: mega_moe: saved_rows must be from 0 to 2147483647, got -1
TypeError: mega_moe: activation must be torch_ep.SwiGLU(...), GeGLU() or ReLU2(), got 'silu'
ValueError: mega_moe: gate_up must be [L, I, H] = [4, 24, 16], got [4, 48, 16]
ValueError: mega_moe: 'relu2' has no gate, so gate_up must be one [L, I, H], got a (gate, up) pair
ValueError: mega_moe: 'relu2' has no gate, so gate_up must be one [L, I, H], got interleaved=True
ValueError: mega_moe: gate_up_bias must be [L, I] = [4, 24], got [4, 48]
ValueError: mega_moe: expert_ids must be [T, K], or have the leading sizes of x, [1, 5], got [5, 1, 2]""",
    )


def test_rail_barrier(group, device):
    good = {"like": torch.empty(0, device=device), "group": "g"}
    text = refusals(ep.rail_barrier, good, {"tag": -1}, {"tag": 16})
    assert_expected_inline(
        text + "\n" + refusals(torch_ep.rail_barrier, {"group": group}, {"tag": "a"}),
        """\
ValueError: rail_barrier: tag must be from 0 to 15, got -1
ValueError: rail_barrier: tag must be from 0 to 15, got 16
TypeError: rail_barrier: tag must be of type int, got str""",
    )


def test_activations(routing, experts):
    text = refusals(torch_ep.SwiGLU, {}, {"limit": 0.0}, {"limit": float("nan")}, {"alpha": float("inf")})
    good = dict(zip(["x", "expert_ids", "expert_weights", "gate_up", "down"], (*routing(5), *experts), strict=True))
    changes = {"activation": "relu"}, {"activation": "geglu", "limit": 7.0}
    assert_expected_inline(
        text + "\n" + refusals(ep.mega_moe, good, *changes),
        """\
ValueError: SwiGLU: limit must be a positive float32 or None, got 0.0
ValueError: SwiGLU: limit must be a positive float32 or None, got nan
ValueError: SwiGLU: alpha and up_offset must be finite in float32, got inf and 0.0
ValueError: mega_moe: activation must be 'swiglu' or 'geglu' or 'relu2', got 'relu'
ValueError: mega_moe: 'geglu' takes no alpha, limit or up_offset, got 1.0, 7.0 and 0.0""",
    )


def test_sizes_and_devices_must_fit_the_group(group, routing, experts):
    (x, ids, weights), (gate_up, down) = routing(5), experts
    text = refusals(
        torch_ep.mega_moe,
        {"x": x, "expert_ids": ids, "expert_weights": weights, "gate_up": gate_up, "down": down, "group": group},
        {"x": x[:, :8], "gate_up": gate_up[..., :8], "down": down[:, :8]},
        {"expert_ids": ids[:, :1], "expert_weights": weights[:, :1]},
        {"gate_up": gate_up[:2], "down": down[:2]},
        {"down": down.to("meta")},
    )
    routed = torch_ep.dispatch(x, ids, weights, group)
    good = {"handle": routed.handle, "group": group}
    assert_expected_inline(
        text + "\n" + refusals(torch_ep.combine, good, {"rows": routed.rows[:, :8]}),
        """\
ValueError: mega_moe: x has H = 8, but group 'g' has hidden=16
ValueError: mega_moe: expert_ids has K = 1, but group 'g' has top_k=2
ValueError: mega_moe: down gives L = 2, but each rank of group 'g' owns 4 of num_experts=4
ValueError: mega_moe: down is on meta, but the first argument is on cpu
ValueError: combine: rows has H = 8, but group 'g' has hidden=16""",
    )


def test_a_second_derivative_is_refused(group, routing, experts):
    x, ids, weights = routing(5)
    routed = torch_ep.dispatch(x, ids, weights, group)
    outputs = {
        "dispatch": routed.rows,
        "combine": torch_ep.combine(routed.rows, routed.handle, group),
        "mega_moe": torch_ep.mega_moe(x, ids, weights, *experts),
    }
    for op, output in outputs.items():
        with pytest.raises(NotImplementedError, match=f"^{op} has no second derivative"):
            torch.autograd.grad(output.sum(), x, create_graph=True)


def test_scalars_of_the_wrong_kind(group, routing, experts):
    good = dict(zip(["x", "expert_ids", "expert_weights"], routing(5), strict=True), group=group)
    fused = good | {"gate_up": experts[0], "down": experts[1]}
    texts = [
        refusals(torch_ep.dispatch, good, {"capacity": False}, {"align": True}),
        refusals(torch_ep.mega_moe, fused, {"saved_rows": True}, {"headroom": False}),
        refusals(torch_ep.SwiGLU, {}, {"limit": "7"}, {"alpha": None}, {"up_offset": True}, {"limit": 1e300}),
    ]
    group.check()
    assert_expected_inline(
        "\n".join(texts),
        """\
TypeError: dispatch: capacity must be of type int, got bool
TypeError: dispatch: align must be of type int, got bool
TypeError: mega_moe: saved_rows must be of type int, got bool
TypeError: mega_moe: headroom must be of type int, got bool
TypeError: SwiGLU: limit must be of type float, got str
TypeError: SwiGLU: alpha must be of type float, got NoneType
TypeError: SwiGLU: up_offset must be of type float, got bool
ValueError: SwiGLU: limit must be a positive float32 or None, got 1e+300""",
    )


def test_no_more_rows_are_saved_than_can_arrive(group, routing, experts):
    for where, most in (group, 512 * 2), (None, 5 * 2):
        y = torch_ep.mega_moe(*routing(5), *experts, where, saved_rows=10**5)
        assert len(y.grad_fn.saved_tensors[0]) == most


def each_op(group, x, ids, weights, experts):
    """Functions of x."""
    handle = torch_ep.dispatch(x, ids, weights, group, capacity=10).handle
    return [
        lambda x: torch_ep.dispatch(x, ids, weights, group).rows,
        lambda x: torch_ep.combine(x.repeat(2, 1), handle, group),
        lambda x: torch_ep.mega_moe(x, ids, weights, *experts, group),
    ]


def test_forward_mode_is_refused(group, routing, experts):
    x, ids, weights = (tensor.detach() for tensor in routing(5))
    for op in each_op(group, x, ids, weights, [matrix.detach() for matrix in experts]):
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            torch.func.jvp(op, (x,), (x,))
        with torch.autograd.forward_ad.dual_level():
            assert op(x).isfinite().all()  # Without a tangent there is nothing to refuse.


def test_a_closed_group_does_not_run_on_the_heir_of_its_name(group, routing, experts):
    x, ids, weights = routing(5)
    ops = each_op(group, x, ids, weights, experts)
    pending = [op(x) for op in ops]
    pending.append(torch_ep.dispatch(torch_ep.quantize(x, "fp8"), ids, weights, group).weights)
    counter = CompileCounter()
    compiled = torch.compile(lambda group: torch_ep.mega_moe(x, ids, weights, *experts, group), backend=counter)
    compiled(group)
    group.close()
    with torch_ep.ExpertGroup(num_experts=4, top_k=2, hidden=16, max_tokens=8, device="cpu", name="g") as heir:
        compiled(heir)
        assert counter.frame_count == 1
        for op in *ops, lambda x: torch_ep.rail_barrier(group), lambda x: compiled(group):
            with pytest.raises(ValueError, match="group 'g' is closed"):
                op(x)
        for output in pending:
            with pytest.raises(ValueError, match="group 'g' is closed"):
                output.sum().backward()


def test_an_old_torch_is_refused():
    program = (
        "import sys, types; sys.modules['torch'] = types.SimpleNamespace(__version__='2.9.1+cpu'); import torch_ep"
    )
    root = torch_ep.__path__[0] + "/.."
    result = subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True, text=True)
    assert "ImportError: torch_ep needs torch 2.11 or later, found 2.9.1+cpu" in result.stderr


@pytest.mark.filterwarnings("ignore:.*(beta|prototype)")
@pytest.mark.parametrize("convert", [torch.Tensor.to_sparse, lambda each: torch.nested.as_nested_tensor([each] * 2)])
def test_tensors_that_are_not_dense(group, routing, experts, convert):
    x, ids, weights = routing(5)
    routed = torch_ep.dispatch(x, ids, weights, group)
    calls = {
        "mega_moe: x": lambda: torch_ep.mega_moe(convert(x), ids, weights, *experts),
        "mega_moe: down": lambda: torch_ep.mega_moe(x, ids, weights, experts[0], convert(experts[1])),
        "dispatch: expert_ids": lambda: torch_ep.dispatch(x, convert(ids), weights, group, capacity=10),
        "dispatch: expert_weights": lambda: torch_ep.dispatch(x, ids, convert(weights), group),
        "combine: rows": lambda: torch_ep.combine(convert(routed.rows), routed.handle, group),
        "quantize: tensor": lambda: torch_ep.quantize(convert(x), "fp8"),
    }
    for blamed, call in calls.items():
        with pytest.raises(TypeError, match=f"{blamed} must be a dense tensor"):
            call()
