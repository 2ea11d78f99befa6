"""`mega_moe(..., fp8_activations=True)`: MXFP4 experts that round tokens and activations to FP8."""

import io
import math
from dataclasses import replace

import pytest
import torch

import torch_ep
from tests.contract import _kit
from tests.contract._setups import Setup, cpu_threads, over, phases
from tests.quantized import _layers
from tests.quantized._layers import EVERY_SIZE, gpt_oss, quantized, step
from tests.quantized.test_experts import _outputs

ACROSS_DOMAINS = [Setup("collective", "phases", 4, "cpu", 2), Setup("cuda", "phases", 4, "cuda", 2)]
FULL = {"hidden": 1024, "inner": 256}  # no short tile, and more stages than shared memory holds


def make(on, tokens=None, **options):
    return _layers.make(on, "mxfp4", tokens, fp8_activations=True, **options)


def verify(on, problem, **options):
    _layers.verify(on, problem, "mxfp4", **{"gradients": False} | options)


@over(EVERY_SIZE + ACROSS_DOMAINS)
def test_output_and_gradients(on):
    verify(on, make(on), gradients=True)


@over(cpu_threads(1) + phases(1))
def test_gpt_oss(on):
    verify(on, gpt_oss(on, fp8_activations=True))


@over(cpu_threads(2) + phases(2))
def test_float16_relu2_and_a_rank_with_no_tokens(on):
    verify(on, make(on, [150, 0], dtype=torch.float16, biases=True, activation=torch_ep.ReLU2()))


@over(phases(1))
@pytest.mark.parametrize("sizes", [FULL, _layers.SIZES["mxfp4"]], ids=["full", "ragged"])
def test_every_width_of_a_tile(on, sizes):
    """Each has a main loop of its own. The last expert has several tiles."""
    rows = torch.tensor([*range(9, 128, 16), 700])
    problem = _kit.make(on, [int(rows.sum())], experts=len(rows), top_k=1, fp8_activations=True, **sizes)
    verify(on, problem.routed([torch.repeat_interleave(rows)[:, None]]), pair=True)


@over(cpu_threads(1) + phases(1))
@pytest.mark.parametrize("sizes", [FULL, _layers.SIZES["mxfp4"]], ids=["full", "ragged"])
def test_blocks_of_very_different_sizes(on, sizes):
    """With values of one size throughout, a neighbour's scale would do."""
    problem = _kit.make(on, experts=4, top_k=2, fp8_activations=True, **sizes)
    generator = torch.Generator().manual_seed(1)

    def uneven(tensor, block):
        factors = 2.0 ** torch.randint(-3, 2, (*tensor.shape[:-1], tensor.shape[-1] // block + 1), generator=generator)
        return (tensor * factors.repeat_interleave(block, -1)[..., : tensor.shape[-1]]).to(on.dtype)

    matrices = {key: uneven(getattr(problem, key), 32) for key in ("gate_up", "down")}
    verify(on, replace(problem, x=[uneven(x, 128) for x in problem.x], **matrices))


@pytest.mark.gpu
def test_the_range_of_scales():
    """Neighbouring lines may be 2**26 apart, wherever they lie. Exponent 255 is NaN."""
    (setup,) = phases(1)
    tensors = quantized(make(setup).local(0, "cuda"), "mxfp4")
    data, scales = tensors["down"]

    def output(powers):
        exponents = (127 + powers[:, None]).to("cuda", torch.uint8).expand(scales.shape).contiguous()
        with torch.no_grad():
            return _kit.forward(None, tensors | {"down": torch_ep.Quantized(data, exponents)}, fp8_activations=True)

    lines = torch.arange(data.shape[1])
    plain = output(0 * lines).cpu()
    for least in (-80, -13, 60):
        powers = least + lines % 27
        assert torch.equal(output(powers).cpu().float(), plain * torch.ldexp(torch.ones(len(lines)), powers))
    assert not output(128 * (lines == 5))[(tensors["ids"] >= 0).any(1), 5].isfinite().any()


@over(phases(1, 4))
def test_a_token_does_not_depend_on_the_others(on):
    problem = make(on, [600] * on.size)
    picks = [torch.tensor([5]), torch.arange(0, 600, 19), torch.arange(599, -1, -1)]
    keys = "x", "ids", "weights"
    parts = [replace(problem, **{key: [each[at] for each in getattr(problem, key)] for key in keys}) for at in picks]
    for whole, *outputs in on(_outputs, [problem, *parts], "mxfp4"):
        assert all(torch.equal(y, whole[at]) for at, y in zip(picks, outputs, strict=True))


@over(cpu_threads(1) + phases(1))
def test_zeros_huge_values_and_nan_stay_in_their_token(on):
    problem = make(on)
    problem, x = problem.routed([problem.ids[0].clamp(min=0)]), problem.x[0].clone()
    x[0], x[1], x[2], x[3, -1] = 0, 1e15 * x[1], 1e-38 * x[2], math.nan
    ((clean, y),) = on(_outputs, [problem, replace(problem, x=[x])], "mxfp4")
    assert torch.equal(y[4:], clean[4:])
    assert not y[0].any() and y[:3].isfinite().all() and y[1].abs().max() > 1e28 and y[3].isnan().all()


def _disagree(rank, setup, problem):
    tensors = quantized(problem.local(rank, setup.device), "mxfp4")
    with setup.group(problem) as group:
        return _kit.caught(group, lambda: _kit.forward(group, tensors, fp8_activations=rank == 1))


@over(cpu_threads(2) + phases(2))
def test_ranks_must_agree(on):
    for error in on(_disagree, make(on)):
        assert isinstance(error, torch_ep.OutOfStepError)
        assert "MXFP4 experts with FP8 activations" in str(error)


def test_fp8_experts_ignore_it_and_others_refuse_it():
    tensors = _layers.make(cpu_threads(1)[0], "fp8", [5]).local(0, "cpu")
    fp8 = quantized(tensors, "fp8")
    _kit.assert_same_bits(step(None, fp8, fp8_activations=True), step(None, fp8))
    with pytest.raises(ValueError, match=r"fp8_activations=True needs quantised experts, but down is torch\.float"):
        _kit.forward(None, tensors, fp8_activations=True)
    with pytest.raises(TypeError, match="fp8_activations must be of type bool"):
        _kit.forward(None, fp8, fp8_activations=1)


def test_a_saved_program_keeps_it():
    class Model(torch.nn.Module):
        def forward(self, tensors):
            matrices = {key: torch_ep.Quantized(*tensors[key]) for key in ("gate_up", "down")}
            return _kit.forward(None, tensors | matrices, fp8_activations=True)

    layer = quantized(make(cpu_threads(1)[0], [5]).local(0, "cpu"), "mxfp4")
    tensors = layer | {key: [part.view(torch.uint8) for part in layer[key]] for key in ("gate_up", "down")}
    file = io.BytesIO()
    torch.export.save(torch.export.export(Model(), (tensors,)), file)
    y = torch.export.load(file).module()(tensors)
    assert torch.equal(y, Model()(tensors)) and not torch.equal(y, _kit.forward(None, layer))
