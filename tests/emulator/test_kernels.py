"""The kernels and their host code on the emulated GPU, against float64. Between them, the tests run every kernel."""

import re
from dataclasses import replace

import pytest
import torch

import torch_ep
from tests.adapters import _layers as adapters
from tests.contract import _kit, test_passes
from tests.contract._setups import Runner
from tests.cuda.test_few import assert_same_bits_among_few_tokens
from tests.emulator import BLACKWELL, emulated, runner
from tests.quantized import _layers
from tests.rails._chunked import Chunked
from torch_ep.backends.cuda import prices
from torch_ep.backends.cuda.runtime.compile import CSRC
from torch_ep.cli._layers import Shape

NOT_EMULATED = {"ep_hold_sms", "ep_grid_barrier"}  # They compete with other kernels, and launches do not overlap here.
RAGGED = {"hidden": 200, "inner": 72}
CLAMPED = torch_ep.SwiGLU(alpha=1.702, limit=1.3, up_offset=1.0)
_claimed = set()


def runs(names, **gpu):
    """The test must launch these kernels, on a `gpu` with these settings. Seeds past 0 are exhaustive."""
    kernels = {f"ep_{name}" for name in names.split()}
    _claimed.update(kernels)
    seeds = [
        pytest.param((kernels, gpu | {"seed": seed}), id=f"seed{seed}", marks=[pytest.mark.exhaustive] * bool(seed))
        for seed in range(4)
    ]
    return pytest.mark.parametrize("gpu", seeds, indirect=True)


@pytest.fixture
def gpu(request):
    kernels, settings = request.param
    with emulated(**{"sms": 6} | settings) as launched:
        yield
    assert kernels <= set(launched)


def test_every_kernel_has_a_test_here():
    text = "".join(path.read_text() for path in CSRC.glob("*.cu"))
    assert set(re.findall(r"\bep_\w+(?=\()", text)) - NOT_EMULATED == _claimed


@runs("sort plan forward backward finish")
def test_a_rank_alone(gpu):
    on = runner(1)
    _kit.verify(on, _kit.make(on))


@runs("backward")
@pytest.mark.parametrize("inner", [64, 2048], ids=["gathered", "pulled"])
def test_a_rank_alone_with_no_tokens_gets_gradients_of_zero(gpu, inner):
    shapes = (0, 128), (0, 2), (2, 2 * inner, 128), (2, 128, inner)
    x, weights, *matrices = (torch.ones(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes)
    y = torch_ep.mega_moe(x, torch.zeros(0, 2, dtype=torch.int64), weights, *matrices)
    for gradient, matrix in zip(torch.autograd.grad(y.sum(), matrices), matrices, strict=True):
        assert torch.equal(gradient, torch.zeros_like(matrix))


@runs("publish barrier invert dispatch combine")
def test_several_ranks(gpu):
    on = runner(4)
    _kit.verify(on, _kit.make(on, [70, 0, 1, 300], experts=8), path="both", saved_rows=100)


@runs("backward")
def test_a_split_backward(gpu):
    test_passes.test_the_second_pass_recalls_what_the_first_found_while_no_rank_has_a_new_gradient(runner(2))


@runs("forward backward", sms=3)
def test_one_block_and_sizes_that_end_inside_a_tile(gpu):
    on = runner(2)
    _kit.verify(on, _kit.make(on, experts=4, top_k=2, biases=True, activation=torch_ep.ReLU2(), **RAGGED))


def _in_layout(rank, setup, problem):
    tensors = problem.local(rank, setup.device)
    tensors |= {key: tensors[key].mT.contiguous().mT for key in ("gate_up", "down")}
    with setup.group(problem) as group:
        return _kit.step(group, tensors, **problem.options)


@runs("forward backward")
def test_float16_interleaved_and_transposed_with_clamps(gpu):
    on = runner(2)
    problem = _kit.make(on, experts=4, dtype=torch.float16, biases=True, activation=CLAMPED, interleaved=True)
    _kit.check(on, problem, on(_in_layout, problem))


@runs("histogram sort")
def test_many_tokens_and_sums_that_are_carried(gpu):
    on = runner(1)
    _kit.verify(on, _kit.make(on, [4200], experts=1, top_k=3, hidden=64, inner=8))


@runs("backward", sms=16, resident=16)
def test_experts_take_turns_at_the_carry_that_they_share(gpu):
    on, rows = runner(1), torch.tensor([4100, 3, 0, 4100, 4100])
    problem = _kit.make(on, [int(rows.sum())], experts=5, top_k=1, hidden=64, inner=8)
    _kit.verify(on, problem.routed([torch.arange(5).repeat_interleave(rows)]))


@runs("plan_few forward_fp8 forward_fp4")
def test_few_tokens(gpu):
    for name in "fp8", "mxfp4":
        assert_same_bits_among_few_tokens(Shape(600, 128, 64, 4, 2), name, [1, 20, 40], device=torch.device("cpu"))


@runs("plan_few forward")
def test_few_tokens_that_fill_several_windows(gpu):
    assert_same_bits_among_few_tokens(Shape(900, 64, 8, 3, 3), "16 bits", [900], device=torch.device("cpu"))


@runs("forward_on_chip backward", sms=4)
def test_activations_that_stay_on_chip(gpu):
    on = runner(1)
    _kit.verify(on, _kit.make(on, [1400], experts=3, top_k=3, hidden=192, inner=136), saved_rows=1500)


@runs("pack_adapters forward backward")
def test_adapters(gpu):
    on = runner(2)
    adapters.verify(on, adapters.make(on, adapters.Case((20, 3), float32=True, strided=True)))


@runs("quantize forward_fp8 backward")
def test_fp8(gpu):
    on = runner(2)
    _layers.verify(on, _layers.make(on, "fp8"), "fp8")


@runs("forward_fp4 backward")
def test_mxfp4(gpu):
    on = runner(2)
    _layers.verify(on, _layers.make(on, "mxfp4", biases=True, activation=CLAMPED, interleaved=True), "mxfp4")


@runs("quantize forward_fp4_fp8")
def test_mxfp4_with_fp8_activations(gpu):
    on = runner(2)
    _layers.verify(on, _layers.make(on, "mxfp4", [150, 9], fp8_activations=True), "mxfp4", gradients=False)


@runs("route pack exchange")
@pytest.mark.parametrize("domain", [1, 2])
def test_several_domains(gpu, domain):
    on = runner(4, domain)
    _kit.verify(on, _kit.make(on, [40, 0, 9, 70], experts=8), path="both")


@runs("paced_exchange deliver heed")
def test_chunks_on_the_other_networks(gpu, ranks):
    for network in "paced", "collectives":
        on = Runner(Chunked("cuda", "phases", 2, "cpu", 1, chunks=3, network=network), ranks)
        _kit.verify(on, _kit.make(on, [40, 9], experts=4))


@runs("dispatch grouped activate activate_backward combine", capability=BLACKWELL)
def test_the_portable_kernels(gpu):
    on = runner(2)
    _kit.verify(on, _kit.make(on, experts=4, top_k=2, biases=True), saved_rows=50)


def _borrow(rank, setup, problem, spare_experts):
    with setup.group(problem, intermediate=problem.down.shape[2], spare_experts=spare_experts) as group:
        result = _kit.step(group, problem.local(rank, setup.device))
        group.check()
        return result, int(group.computed_rows)


@runs("balance lend await_lenders repay")
def test_borrowed_experts(gpu, monkeypatch):
    """At the real prices, layers this small would never lend."""
    monkeypatch.setattr(prices, "prices_of", lambda variant: prices.Prices(*[1] * len(prices.Prices._fields)))
    on = runner(4)
    problem = _kit.make(on, experts=8, top_k=2, biases=True)
    problem = replace(problem, ids=[torch.where(ids % 4 > 0, ids % 2, ids) for ids in problem.ids])
    (results, rows), (unbalanced, own_rows) = (zip(*on(_borrow, problem, spares), strict=True) for spares in (2, 0))
    _kit.check(on, problem, results)
    assert sum(rows) == sum(own_rows) and max(rows) < 0.5 * max(own_rows)
    for got, wanted in zip(results, unbalanced, strict=True):
        assert all(torch.equal(got[key], wanted[key]) for key in ("y", "x", "weights"))
