"""Outputs and gradients of `mega_moe` with adapters."""

import itertools
from dataclasses import replace

import pytest
import torch

import torch_ep
from tests.adapters._layers import CASES, GPT_OSS, PARTS, Case, check, forward, loras, make, step, verify
from tests.contract import _kit
from tests.contract._setups import across, cpu_threads, gloo, over, phases
from tests.quantized._layers import MATRICES
from torch_ep.testing import reference_moe

each_case = pytest.mark.parametrize("case", CASES)


@across(cpu_threads(1, 4) + gloo(2) + phases(1, 4))
@each_case
def test_output_and_gradients(on, case):
    verify(on, make(on, case))


@over(cpu_threads(1) + phases(1))
@each_case
def test_with_no_group(on, case):
    layer = make(on, case)
    check(on, layer, [step(None, layer.local(0, on.device), **layer.problem.options)])


@over(cpu_threads(1))
@pytest.mark.parametrize("format", ["", "fp8", "mxfp4"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_every_layout_and_activation_with_each_adapter(on, format, dtype):
    layouts = [
        Case(options=GPT_OSS),
        Case(pair=True, float32=True, options={"biases": True}),
        Case(transposed=not format, strided=True, options={"activation": torch_ep.GeGLU()}),
        Case(float32=True, options={"activation": torch_ep.ReLU2()}),
    ]
    cases = itertools.product(layouts, [(8, 0), (0, 1), (128, 100)])
    sizes = {"dtype": dtype, "experts": 2, "hidden": 64, "inner": 32}
    # A gradient is rounded to its adapter's dtype, and the tolerance here is that of the tokens'.
    cases = [replace(case, ranks=r, format=format, float32=case.float32 and dtype.itemsize == 2) for case, r in cases]
    verify(on, *(make(on, case, **sizes) for case in cases))


@over(cpu_threads(4) + phases(1, 4))
@pytest.mark.parametrize("case", ["plain", "fp8", "mxfp4", "fp8_activations"])
def test_many_tiles_idle_experts_and_a_rank_with_no_tokens(on, case):
    layer = make(on, case, [1500 if on.device == "cuda" else 70, 0, 1, 300][: on.size])
    skewed = layer.problem.routed([ids.clamp(max=2) for ids in layer.problem.ids])
    verify(on, layer, replace(layer, problem=skewed))


@across(cpu_threads(2) + phases(2))
def test_ranks_may_want_different_gradients(on):
    everything = (*MATRICES, *PARTS, "x", "weights")
    for frozen in [(), everything], [("x", "weights", "gate_up_a", "down_b"), ("x", "weights", "gate_up_b", "down_a")]:
        verify(on, make(on), frozen=frozen)


def _without_and_with_zeros(rank, setup, layer):
    tensors = layer.local(rank, setup.device)
    bare = {key: value for key, value in tensors.items() if key not in PARTS}
    zeroed = tensors | {key: torch.zeros_like(tensors[key]) for key in ("gate_up_b", "down_b") if key in tensors}
    with setup.group(layer.problem) as group, torch.no_grad():
        outputs = [forward(group, each, **layer.problem.options).cpu() for each in (bare, zeroed)]
        group.check()
    return outputs


@over(cpu_threads(2) + phases(2))
@each_case
def test_with_b_all_zero_the_output_has_the_bits_of_a_call_without_adapters(on, case):
    dtypes = [torch.float32, torch.bfloat16] if on.device == "cpu" else [CASES[case].options.get("dtype")]
    for dtype in dtypes:
        for bare, zeroed in on(_without_and_with_zeros, make(on, case, dtype=dtype)):
            assert torch.equal(bare.view(torch.uint8), zeroed.view(torch.uint8))


def _settings(rank, setup, layer):
    tensors = layer.local(rank, setup.device)
    sms = torch.cuda.get_device_properties(0).multi_processor_count if setup.device == "cuda" else 16
    with setup.group(layer.problem) as group:
        choices = [(2, None), (2, None), (0, 0), (3 + rank, 40), (sms - 2, 10**6)]
        results = [step(group, tensors, headroom=headroom, saved_rows=rows) for headroom, rows in choices]
        group.check()
    return [_kit.to_cpu(result) for result in results]


@over(cpu_threads(2) + phases(2))
def test_a_repeat_headroom_and_saved_rows_change_no_bit(on):
    for first, *others in on(
        _settings, make(on, "plain", [300 if on.device == "cuda" else 50] * 2, dtype=torch.bfloat16)
    ):
        for other in others:
            _kit.assert_same_bits(other, first)


@over(phases(1))
def test_a_tokens_bits_depend_on_no_other_token(on):
    tensors = make(on, "plain", [700]).local(0, on.device)
    few = tensors | {key: tensors[key][:3] for key in ("x", "ids", "weights")}
    with torch.no_grad():
        assert torch.equal(forward(None, few), forward(None, tensors)[:3])


@over(cpu_threads(1))
def test_the_reference_takes_adapters(on):
    tensors = make(on, dtype=torch.float64).local(0, "cpu")
    given = [tensors[key] for key in ("x", "ids", "weights", "gate_up", "down")]
    torch.testing.assert_close(reference_moe(*given, **loras(tensors)), forward(None, tensors))
