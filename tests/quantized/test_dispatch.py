"""`dispatch` of FP8 tokens."""

import pytest
import torch

import torch_ep
from tests.contract import _kit
from tests.contract._setups import cpu_threads, over, phases
from tests.quantized._layers import EVERY_SIZE


def _both_ways(rank, setup, problem, options):
    """Around the same experts: FP8 tokens, and their values as 16-bit tokens."""
    tensors, results = problem.local(rank, setup.device), []
    fp8 = torch_ep.quantize(tensors["x"], "fp8")
    with setup.group(problem) as group:
        for x in (fp8, torch_ep.dequantize(fp8, setup.dtype)):
            weights = tensors["weights"].clone().requires_grad_()
            routed = torch_ep.dispatch(x, tensors["ids"], weights, group, **options)
            rows = routed.rows
            if x is fp8:
                assert (type(rows), rows.data.dtype) == (torch_ep.Quantized, torch.float8_e4m3fn)
                assert rows.data.is_contiguous() and rows.scales.is_contiguous() and not rows.scales.requires_grad
                rows = torch_ep.dequantize(rows, setup.dtype)
            y = torch_ep.combine(2 * rows, routed.handle, group, weights=routed.weights)
            y.backward(tensors["grad"])
            fields = {key: getattr(routed, key) for key in ("weights", "counts", "offsets")}
            result = fields | {"rows": rows, "y": y, "d_weights": weights.grad}
            results.append({key: value.detach().cpu() for key, value in result.items()})
        group.check()
    return results


@over(EVERY_SIZE)
@pytest.mark.parametrize(
    ("hidden", "options"), [(400, {}), (128, {"capacity": 1200, "align": 16}), (8, {"align": 4})], ids=str
)
def test_it_is_the_dispatch_of_the_values(on, hidden, options):
    problem = _kit.make(on, [37, 0, 66, 1][: on.size], hidden=hidden, inner=8)
    results = on(_both_ways, problem, options)
    assert results[0][0]["d_weights"].any()
    for fp8, plain in results:
        _kit.assert_same_bits(fp8, plain)


def _echo(rank, setup, problem, data, scales, dtype):
    x = torch_ep.Quantized(data.to(setup.device).view(torch.float8_e4m3fn), scales.to(setup.device).view(torch.float32))
    ids = torch.full((len(data), 1), (rank + 1) % setup.size, device=setup.device)
    with setup.group(problem) as group, torch.no_grad():
        rows = torch_ep.dispatch(x, ids, ids.to(dtype), group).rows
        group.check()
    return rows.data.view(torch.uint8).cpu(), rows.scales.view(torch.int32).cpu()


@over(EVERY_SIZE)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_bit_pattern_arrives(on, dtype):
    """Pairs of bytes travel in the router weights' 16-bit dtype, and some of those are signalling NaNs."""
    data = torch.arange(-(2**15), 2**15).short().view(torch.uint8).view(-1, 512)
    scales = torch.randint(-(2**31), 2**31, (len(data), 4), generator=torch.Generator().manual_seed(0)).int()
    problem = _kit.make(on, [len(data)] * on.size, experts=on.size, top_k=1, hidden=512, inner=8)
    for got_data, got_scales in on(_echo, problem, data, scales, dtype):
        assert torch.equal(got_data, data)
        assert torch.equal(got_scales, scales)


def _too_small(rank, setup, problem):
    tensors = problem.local(rank, setup.device)
    with setup.group(problem, on_fault="defer") as group, torch.no_grad():
        x = torch_ep.quantize(tensors["x"], "fp8")
        rows = torch_ep.dispatch(x, tensors["ids"], tensors["weights"], group, capacity=3).rows
        with pytest.raises(torch_ep.CapacityError, match="dispatch"):
            group.check()
        return torch_ep.dequantize(rows).cpu()


@over(cpu_threads(1) + phases(1))
def test_after_a_fault_rows_dequantise_to_nan(on):
    (rows,) = on(_too_small, _kit.make(on))
    assert rows.shape == (3, 128)
    assert rows.isnan().all()


def _straight_through(rank, setup, problem):
    """x's gradient as FP8 tokens, and as their values. Rank 1's tokens are frozen, and it still has to answer."""
    tensors, results = problem.local(rank, setup.device), []
    with setup.group(problem) as group:
        for fp8 in True, False:
            x = tensors["x"] if fp8 else torch_ep.dequantize(torch_ep.quantize(tensors["x"], "fp8"), setup.dtype)
            x, weights = x.detach().requires_grad_(rank != 1), tensors["weights"].clone().requires_grad_()
            routed = torch_ep.dispatch(torch_ep.quantize(x, "fp8") if fp8 else x, tensors["ids"], weights, group)
            rows = torch_ep.dequantize(routed.rows, setup.dtype) if fp8 else routed.rows
            torch_ep.combine(rows.sin(), routed.handle, group, weights=routed.weights).backward(tensors["grad"])
            results.append(_kit.to_cpu({"weights": weights.grad} | ({"x": x.grad} if rank != 1 else {})))
    _kit.assert_same_bits(*results)
    assert all(each.any() for each in results[0].values())


@over(EVERY_SIZE)
def test_tokens_get_their_gradient_straight_through_the_rounding(on):
    on(_straight_through, _kit.make(on))


def test_a_gradient_that_cannot_reach_the_tokens_is_refused():
    x, ids = torch.randn(3, 128, requires_grad=True), torch.zeros(3, 1, dtype=torch.int64)
    with torch_ep.ExpertGroup(num_experts=1, top_k=1, hidden=128, max_tokens=3, device="cpu") as group:

        def rebuilt(x):
            return torch_ep.dispatch(torch_ep.Quantized(*torch_ep.quantize(x, "fp8")), ids, ids.float(), group)

        for call in rebuilt, torch.compile(rebuilt, backend="aot_eager", fullgraph=True):
            with pytest.raises((ValueError, RuntimeError), match="require grad"):
                call(x)
        data, scales = torch_ep.dispatch(torch_ep.quantize(x, "fp8"), ids, ids.float(), group).rows
        with pytest.raises(RuntimeError, match=r"use torch_ep\.dequantize"):
            (data.float() * scales).sum().backward()


def test_compiled_code_refuses_it_too_and_lets_unused_scales_pass():
    x = torch.randn(3, 128, requires_grad=True)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def both_ways(x):
        tokens = torch_ep.quantize(x, "fp8")
        return torch_ep.dequantize(tokens), tokens.data.float() * tokens.scales

    both_ways(x)[0].sum().backward()
    assert torch.equal(x.grad, torch.ones_like(x))
    with pytest.raises(RuntimeError, match=r"use torch_ep\.dequantize"):
        both_ways(x)[1].sum().backward()
    torch.library.opcheck(torch.ops.ep._refuse_scale_gradient, (torch.zeros(3, 1),))
