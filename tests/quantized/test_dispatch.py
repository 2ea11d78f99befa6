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
