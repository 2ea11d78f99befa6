"""`mega_moe` with quantised experts."""

import math
from dataclasses import replace

import pytest
import torch

import torch_ep
from tests.contract import _kit
from tests.contract._setups import cpu_threads, over, phases
from tests.quantized._layers import EVERY_SIZE, FORMATS, gpt_oss, make, quantized, step, verify

each_format = pytest.mark.parametrize("kind", FORMATS)


@over(EVERY_SIZE)
@each_format
@pytest.mark.parametrize("pair", [False, True], ids=["stacked", "pair"])
def test_output_and_gradients(on, kind, pair):
    verify(on, make(on, kind), kind, pair)


@over(EVERY_SIZE)
@each_format
def test_gpt_oss(on, kind):
    verify(on, gpt_oss(on), kind, gradients=kind == "mxfp4" or on.device == "cpu")


@over(phases(1, 4))
@each_format
def test_many_tiles_and_a_rank_with_no_tokens(on, kind):
    verify(on, make(on, kind, [1500, 0, 1, 700][: on.size]), kind)


@over(phases(1))
@each_format
@pytest.mark.parametrize("tokens", [9, 700])
def test_sizes_that_fill_every_tile(on, kind, tokens):
    """The kernels skip their checks at edges, and MXFP4 reads its exponents a word at a time."""
    verify(on, _kit.make(on, [tokens], experts=4, top_k=2, hidden=512, inner=256), kind, gradients=False)


@over(phases(1))
def test_long_lines_of_mxfp4_exponents(on):
    """Each stage copies a share of them, for four stages. Neither GEMM has a multiple of four."""
    rows = torch.tensor([5, 24, 40, 140])
    problem = _kit.make(on, [int(rows.sum())], experts=len(rows), top_k=1, hidden=21 * 128, inner=3 * 128)
    powers = torch.randint(-3, 2, (*problem.gate_up.shape[:2], 21 * 4), generator=torch.Generator().manual_seed(1))
    problem = replace(problem, gate_up=(problem.gate_up * 2.0 ** powers.repeat_interleave(32, -1)).to(on.dtype))
    verify(on, problem.routed([torch.repeat_interleave(rows)[:, None]]), "mxfp4", gradients=False)


@pytest.mark.gpu
def test_exponents_that_do_not_begin_on_a_word():
    (setup,) = phases(1)
    tensors = quantized(_kit.make(setup, experts=4, top_k=2, hidden=512, inner=256).local(0, "cuda"), "mxfp4")
    data, scales = tensors["down"]
    shifted = torch.nn.functional.pad(scales.view(torch.uint8), (1, 0))[..., 1:]
    with torch.no_grad():
        y = _kit.forward(None, tensors | {"down": torch_ep.Quantized(data, shifted)})
        assert torch.equal(y, _kit.forward(None, tensors))


@pytest.mark.gpu
def test_the_range_of_mxfp4_scales():
    """Scales from 2**-93 to 2**33 are exact, and larger ones are never silently wrong."""
    (setup,) = phases(1)
    tensors = quantized(make(setup, "mxfp4").local(0, "cuda"), "mxfp4")
    data, scales = tensors["down"]

    def output(power, factor=1.0):
        down = torch_ep.Quantized(data, torch.full_like(scales.view(torch.uint8), 127 + power))
        with torch.no_grad():
            return _kit.forward(None, tensors | {"down": down, "x": factor * tensors["x"]}).float()

    assert torch.equal(output(33), output(0) * 2.0**33)
    assert torch.equal(output(-93, 2.0**30), output(0, 2.0**30) * 2.0**-93)
    assert not output(34)[(tensors["ids"] >= 0).any(1)].isfinite().any()


@over(cpu_threads(2) + phases(2))
@each_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_tokens_geglu_and_a_rank_with_no_tokens(on, kind, dtype):
    problem = make(on, kind, [24, 0], dtype=dtype, activation=torch_ep.GeGLU())
    verify(on, problem, kind, gradients=on.device == "cpu" or dtype == on.dtype)


@over(cpu_threads(1) + phases(1))
@each_format
def test_blocks_of_very_different_sizes(on, kind):
    """With values of one size throughout, a neighbour's scale would do."""
    problem, generator = make(on, kind), torch.Generator().manual_seed(1)

    def uneven(tensor, *dims):
        for dim in dims:
            factors = 2.0 ** torch.randint(-2, 2, (tensor.shape[dim] // 128 + 1,), generator=generator)
            tensor = (tensor.movedim(dim, -1) * factors.repeat_interleave(128)[: tensor.shape[dim]]).movedim(-1, dim)
        return tensor.to(on.dtype).contiguous()

    matrices = {key: uneven(getattr(problem, key), 1, 2) for key in ("gate_up", "down")}
    verify(on, replace(problem, x=[uneven(x, 1) for x in problem.x], **matrices), kind)


def _settings(rank, setup, problem, kind):
    tensors = quantized(problem.local(rank, setup.device), kind)
    sms = torch.cuda.get_device_properties(0).multi_processor_count if setup.device == "cuda" else 16
    with setup.group(problem) as group:
        choices = [(0, None), (2, 0), (7 + rank, 40), (sms - 2, 10**6)]
        results = [step(group, tensors, headroom=headroom, saved_rows=rows) for headroom, rows in choices]
        group.check()
    return results


@over(EVERY_SIZE)
@each_format
def test_headroom_and_saved_rows_change_no_bit(on, kind):
    for first, *others in on(_settings, make(on, kind, [300 if on.device == "cuda" else 20] * on.size), kind):
        for other in others:
            _kit.assert_same_bits(other, first)


def _outputs(rank, setup, problems, kind):
    """y for problems that share their experts."""
    tensors = quantized(problems[0].local(rank, setup.device), kind)
    with setup.group(problems[0]) as group, torch.no_grad():
        outputs = []
        for problem in problems:
            tokens = {key: getattr(problem, key)[rank].to(setup.device) for key in ("x", "ids", "weights")}
            outputs.append(_kit.forward(group, tensors | tokens, **problem.options).cpu())
        group.check()
    return outputs


@over(phases(1, 4))
@each_format
def test_a_token_does_not_depend_on_the_others(on, kind):
    """Library GEMMs make no such promise, so it is for the kernels alone."""
    problem = make(on, kind, [600] * on.size)
    picks = [torch.tensor([5]), torch.arange(0, 600, 19), torch.arange(599, -1, -1)]
    parts = [
        replace(problem, **{key: [each[pick] for each in getattr(problem, key)] for key in ("x", "ids", "weights")})
        for pick in picks
    ]
    for whole, *outputs in on(_outputs, [problem, *parts], kind):
        for pick, y in zip(picks, outputs, strict=True):
            assert torch.equal(y, whole[pick])


@over(EVERY_SIZE)
@each_format
def test_zeros_huge_values_and_nan_stay_in_their_token(on, kind):
    problem = make(on, kind)
    problem = problem.routed([ids.clamp(min=0) for ids in problem.ids])
    odd = [x.clone() for x in problem.x]
    for x in odd:
        x[0], x[1, 128:256], x[2], x[3] = 0, 0, 1e15 * x[2], 1e-38 * x[3]
        x[4], x[5, -1], x[6, 0], x[7] = math.nan, math.nan, math.inf, torch.finfo(x.dtype).max
    for clean, y in on(_outputs, [problem, replace(problem, x=odd)], kind):
        assert torch.equal(y[8:], clean[8:])
        assert not y[0].any()
        assert y[:4].isfinite().all()
        assert y[2].abs().max() > 1e28
        assert y[4:6].isnan().all()
        assert not y[6].isfinite().any()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@each_format
def test_checkpoints_bytes_and_strides_give_the_same_bits(device, kind):
    (setup,) = phases(1) if device == "cuda" else cpu_threads(1)
    tensors = quantized(make(setup, kind).local(0, device), kind)
    wanted = step(None, tensors)

    def gaps(part):
        wide = part.view(torch.uint8 if part.element_size() == 1 else part.dtype).repeat_interleave(2, dim=0)
        return wide[::2].view(part.dtype)

    forms = [lambda data, scales: (gaps(data), gaps(scales))]
    if kind == "fp8":
        forms.append(lambda data, scales: (data.view(torch.uint8), scales))
        forms.append(lambda data, scales: (data.mT.contiguous().mT, scales.mT.contiguous().mT))
    else:
        forms.append(lambda data, scales: (data.view(torch.int8), scales))
        forms.append(lambda data, scales: (data.view(torch.uint8).unflatten(2, (-1, 16)), scales.view(torch.uint8)))
    for form in forms:
        got = step(None, tensors | {key: torch_ep.Quantized(*form(*tensors[key])) for key in ("gate_up", "down")})
        if kind == "fp8" and device == "cpu":  # A library GEMM's order of summation follows the strides.
            torch.testing.assert_close(got, wanted, rtol=0, atol=1e-4 * float(wanted["weights"].abs().max()))
        else:
            _kit.assert_same_bits(got, wanted)


@each_format
def test_autocast_leaves_the_scales_alone(kind):
    tensors = quantized(make(cpu_threads(1)[0], kind, [5]).local(0, "cpu"), kind)
    with torch.autocast("cpu", torch.bfloat16):
        y = _kit.forward(None, tensors)
    assert torch.equal(y, _kit.forward(None, tensors | {"x": tensors["x"].bfloat16()}))


@pytest.mark.gpu
@each_format
def test_no_dequantised_copy_is_made(kind):
    (setup,) = phases(1)
    tensors = make(setup, kind, [16]).local(0, "cuda")
    tensors = quantized(tensors, kind)
    for key in ("gate_up", "down"):
        tensors[key] = torch_ep.Quantized(
            *(part.view(torch.uint8).repeat(512, 1, 1).view(part.dtype) for part in tensors[key])
        )
    step(None, tensors)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(None, tensors)
    assert torch.cuda.max_memory_allocated() - before < tensors["gate_up"].data.nbytes


@over(EVERY_SIZE)
@pytest.mark.parametrize("kind", FORMATS)
def test_relu2(on, kind):
    verify(on, make(on, kind, biases=True, activation=torch_ep.ReLU2()), kind)


def _with_exponents(rank, setup, problem):
    tensors = quantized(problem.local(rank, setup.device), "fp8")
    exponents = {key: (tensors[key].scales.log2().ceil() + 127).to(torch.uint8) for key in ("gate_up", "down")}
    forms = lambda e: torch.exp2(e.float() - 127), lambda e: e, lambda e: e.view(torch.float8_e8m0fnu)
    with setup.group(problem) as group:
        layers = [{key: tensors[key]._replace(scales=form(e)) for key, e in exponents.items()} for form in forms]
        wanted, *results = (step(group, tensors | each) for each in layers)
    for result, each in zip(results, layers[1:], strict=True):
        _kit.assert_same_bits(result, wanted)
        assert torch.equal(torch_ep.dequantize(each["down"]), torch_ep.dequantize(layers[0]["down"]))


@over(EVERY_SIZE)
def test_fp8_scales_may_be_exponents(on):
    on(_with_exponents, make(on, "fp8"))
