"""`quantize` and `dequantize`, against the formats' definitions and the loaders of `transformers`."""

import math
from types import SimpleNamespace

import pytest
import torch

from tests.quantized._layers import FORMATS, through_fp8
from torch_ep import Quantized, dequantize, quantize

E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_fp8_weights_have_a_scale_per_block_short_ones_included():
    weight = torch.randn(2, 200, 272) * torch.logspace(-3, 3, 272)
    data, scales = pair = quantize(weight, "fp8")
    assert (data.dtype, data.shape, scales.dtype) == (torch.float8_e4m3fn, weight.shape, torch.float32)
    most = [[[block.abs().max() for block in band.split(128, 1)] for band in each.split(128)] for each in weight]
    assert torch.equal(scales, torch.tensor(most) / 448)
    scale = scales.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, :200, :272]
    assert torch.equal(dequantize(pair), data.float() * scale)
    assert ((dequantize(pair) - weight).abs() <= torch.maximum(weight.abs() / 16, scale / 1024)).all()


@pytest.mark.parametrize("tokens", [0, 1, 5])
def test_fp8_tokens_have_a_scale_per_128_values(tokens):
    x = torch.randn(400, tokens, dtype=torch.bfloat16, requires_grad=True).T
    pair = quantize(x, "fp8")
    assert (pair.scales.shape, pair.scales.requires_grad, pair.data.is_contiguous()) == ((tokens, 4), True, True)
    assert torch.equal(dequantize(pair), through_fp8(x))


def test_mxfp4_rounds_to_nearest_even_with_the_low_nibble_first():
    ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 5.01]
    values = torch.tensor(E2M1 + ties)
    data, scales = pair = quantize(torch.cat([values, -values]).view(1, 1, 32) / 8, "mxfp4")
    assert (data.dtype, scales.dtype) == (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)
    assert scales.float().tolist() == [[[1 / 8]]]
    assert data.view(torch.uint8)[0, 0, [0, 1, 2, 3, 8]].tolist() == [0x10, 0x32, 0x54, 0x76, 0x98]
    wanted = [*E2M1, 0, 1, 1, 2, 2, 4, 4, 6]
    assert (8 * dequantize(pair)).flatten().tolist() == wanted + [-value for value in wanted]


def test_mxfp4_takes_the_least_scale_that_clips_nothing():
    weight = torch.randn(2, 50, 96) * torch.logspace(-30, 30, 50)[:, None]
    most = weight.unflatten(2, (3, 32)).abs().amax(3) / quantize(weight, "mxfp4").scales.float()
    assert ((most > 3) & (most <= 6)).all()


@pytest.mark.parametrize("kind", FORMATS)
def test_extreme_values_stay_in_their_block(kind):
    x = torch.randn(5, 256, dtype=torch.bfloat16)
    clean = dequantize(quantize(x, kind), x.dtype)
    x[0, :128], x[1, 0], x[2, 0], x[3, 0], x[4, :128] = 0, torch.finfo(x.dtype).max, math.nan, -math.inf, 1e-40
    got = dequantize(quantize(x, kind), x.dtype)
    assert torch.equal(got[:, 128:], clean[:, 128:])
    assert not got[0, :128].any()
    assert got[[1, 4]].isfinite().all() and got[1, 0] > 2e38
    assert got[2:4, 0].isnan().all()


def _random_mxfp4():
    return torch.randint(256, (2, 24, 3, 16), dtype=torch.uint8), torch.randint(100, 140, (2, 24, 3), dtype=torch.uint8)


def test_gpt_oss_checkpoints_mean_what_transformers_loads():
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")
    blocks, scales = _random_mxfp4()
    wanted = mxfp4.convert_moe_packed_tensors(blocks, scales).mT
    assert torch.equal(dequantize(Quantized(blocks, scales), torch.bfloat16), wanted)


def test_deepseek_checkpoints_mean_what_transformers_loads():
    fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
    quantizer = SimpleNamespace(quantization_config=SimpleNamespace(weight_block_size=(128, 128), scale_fmt="float"))
    saved = fp8.Fp8Quantize(quantizer).convert({"w.weight": torch.randn(2, 256, 384) * torch.logspace(-2, 2, 384)})
    blocks, scales = _random_mxfp4()
    v3 = saved["w.weight"], saved["w.weight_scale_inv"]
    v4 = blocks.flatten(2).view(torch.int8), scales.view(torch.float8_e8m0fnu)
    for pair in (v3, v4):
        assert torch.equal(dequantize(Quantized(*pair)), fp8.Fp8Dequantize(None)._dequantize_one(*pair, torch.float32))
