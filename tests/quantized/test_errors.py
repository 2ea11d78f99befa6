"""Wrong arguments, for real tensors and for fakes."""

import pytest
import torch

import torch_ep
from torch_ep import Quantized, dequantize, quantize

FP8, FP4, E8M0 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2, torch.float8_e8m0fnu


@pytest.fixture(params=["cpu", "meta"], autouse=True)
def device(request):
    with torch.device(request.param):
        yield request.param


def pair(data, data_dtype, scales, scales_dtype=torch.float32):
    return Quantized(torch.empty(data, dtype=data_dtype), torch.empty(scales, dtype=scales_dtype))


def fp8(*shape):
    return quantize(torch.zeros(shape), "fp8")


def mxfp4(*shape):
    return quantize(torch.zeros(shape), "mxfp4")


def learning(quantized):
    return quantized._replace(scales=torch.nn.Parameter(quantized.scales))


def routing():
    return torch.zeros(3, 2, dtype=torch.int64), torch.ones(3, 2)


def moe(gate_up=None, down=None, hidden=160):
    gate_up, down = fp8(2, 192, 160) if gate_up is None else gate_up, fp8(2, 160, 96) if down is None else down
    return torch_ep.mega_moe(torch.zeros(3, hidden), *routing(), gate_up, down)


def send(x):
    with torch_ep.ExpertGroup(num_experts=2, top_k=2, hidden=160, max_tokens=4, device="cpu") as group:
        return torch_ep.dispatch(x, *routing(), group, capacity=6)


CASES = [
    (lambda: moe(pair((2, 192, 160), FP8, (2, 1, 2))), ValueError, r"gate_up.scales .* \[2, 2, 2\], got \[2, 1, 2\]"),
    (lambda: moe(down=pair((2, 160, 96), FP8, (2, 160, 1))), ValueError, r"down.scales .* 128 x 128"),
    (
        lambda: moe(pair((2, 192, 160), FP8, (2, 2, 2), torch.bfloat16)),
        TypeError,
        "float32 or .*e8m0fnu or torch.uint8, got torch.bfloat16",
    ),
    (lambda: moe(pair((2, 192, 80), FP4, (2, 192, 5))), TypeError, "MXFP4 gate_up.scales .* got torch.float32"),
    (lambda: moe(pair((2, 192, 80), FP4, (2, 192, 10), E8M0)), ValueError, r"\[2, 192, 5\], got \[2, 192, 10\]"),
    (lambda: moe(pair((2, 192, 10, 8), torch.uint8, (2, 192, 10), torch.uint8)), ValueError, "in/32, 16"),
    (lambda: moe(pair((2, 192, 160), torch.float8_e5m2, (2, 2, 2))), TypeError, "gate_up.data .* got .*e5m2"),
    (lambda: moe(down=pair((2, 160, 24), FP4, (2, 160, 1), E8M0)), ValueError, "48 values.* multiple of 32"),
    (lambda: moe(fp8(2, 48, 160), fp8(2, 160, 24)), ValueError, "multiples of 16, got 160 and 24"),
    (lambda: moe(fp8(2, 192, 24), fp8(2, 24, 96), hidden=24), ValueError, "multiples of 16, got 24 and 96"),
    (lambda: moe(fp8(2, 96, 160)), ValueError, r"\[L, 2I, H\] = \[2, 192, 160\] values, got \[2, 96, 160\]"),
    (lambda: moe(hidden=96), ValueError, r"x has H = 96, but down is \[L, H, I\] = \[2, 160, 96\]$"),
    (lambda: moe(down=fp8(160, 96)), ValueError, r"down must hold \[L, H, I\]"),
    (lambda: moe((fp8(2, 96, 160), fp8(3, 96, 160))), ValueError, r"up must hold \[L, I, H\]"),
    (lambda: moe(mxfp4(2, 192, 160)), TypeError, "down is FP8, gate_up is MXFP4"),
    (lambda: moe(down=torch.zeros(2, 160, 96)), TypeError, "down is torch.float32 without scales, gate_up is FP8"),
    (lambda: moe((fp8(2, 96, 160), torch.zeros(2, 96, 160))), TypeError, "up is torch.float32 without scales"),
    (lambda: moe(down=fp8(2, 160, 96)._replace(scales=None)), TypeError, "down.scales must be of type Tensor"),
    (lambda: moe(learning(fp8(2, 192, 160))), ValueError, "gate_up require grad"),
    (lambda: moe(down=learning(fp8(2, 160, 96))), ValueError, "down require grad"),
    (lambda: send(mxfp4(3, 160)), TypeError, "must be FP8, got MXFP4"),
    (lambda: send(pair((3, 160), FP8, (3, 1))), ValueError, r"x.scales .* \[3, 2\], got \[3, 1\]"),
    (lambda: send(pair((3, 160), FP8, (3, 2), torch.float64)), TypeError, "x.scales .* got torch.float64"),
    (lambda: send(fp8(1, 3, 160)), ValueError, r"x must be \[T, H\]"),
    (lambda: send(learning(fp8(3, 160))), ValueError, "x require grad"),
    (lambda: quantize(torch.zeros(3, 32), "int4"), ValueError, "'fp8' or 'mxfp4', got 'int4'"),
    (lambda: quantize(torch.zeros(3, 48), "mxfp4"), ValueError, r"multiple of 32, got \[3, 48\]"),
    (lambda: quantize(torch.zeros(32), "fp8"), ValueError, r"got \[32\]"),
    (lambda: quantize(torch.zeros(0, 32, 32), "fp8"), ValueError, r"got \[0, 32, 32\]"),
    (lambda: quantize(torch.zeros(3, 32).int(), "fp8"), TypeError, "got torch.int32"),
    (lambda: dequantize(torch.zeros(3, 32)), TypeError, "Quantized, got Tensor"),
    (lambda: dequantize(fp8(3, 32), torch.int8), TypeError, "got torch.int8"),
    (lambda: dequantize(pair((3, 160), FP8, (1, 2))), ValueError, r"\[3, 2\], got \[1, 2\]"),
]


@pytest.mark.parametrize(("call", "kind", "message"), CASES, ids=[case[2] for case in CASES])
def test_refused(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


def test_parameters_serve_without_gradients():
    gate_up = Quantized(*map(torch.nn.Parameter, fp8(2, 192, 160)))
    with torch.no_grad():
        assert moe(gate_up).shape == (3, 160)


def test_scales_on_another_device(device):
    other = "meta" if device == "cpu" else "cpu"
    with pytest.raises(ValueError, match=f"down.scales is on {other}"):
        moe(down=fp8(2, 160, 96)._replace(scales=torch.ones(2, 2, 1, device=other)))
