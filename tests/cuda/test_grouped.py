"""The portable kernels against torch's library: on a GPU, and on a CPU that runs their source thread by thread."""

import functools
import itertools

import pytest
import torch

from tests.cuda._host import run_on_host
from torch_ep.backends._contract import Experts
from torch_ep.backends._grouped import LibraryGrouped, Matrices, Term
from torch_ep.backends.cuda.grouped import KernelGrouped
from torch_ep.meta._activations import Activation

# An expert with two large tiles, empty ones between and at both ends, and more than a warp looks at in one go.
COUNTS = [0, 131, 1, 0, 17, *[0] * 29, 5, 0]
ROWS, SPARE = sum(COUNTS), 7
SHAPE = 160, 416  # more than one tile and more than the stages hold, and both end inside one


class Bench:
    """Small integers, whose products and sums are exact in any order."""

    def __init__(self, device, dtype):
        self.device, self.dtype, self._generator = device, dtype, torch.Generator().manual_seed(0)
        offsets = torch.tensor(COUNTS).cumsum(0).to(device, torch.int32)
        self.kernels, self.library = functools.partial(KernelGrouped, offsets), LibraryGrouped.of(offsets)

    def integers(self, *shape, low=-3, high=4, dtype=None):
        values = torch.randint(low, high, shape, generator=self._generator, dtype=torch.int16)
        return values.to(self.device).to(dtype or self.dtype)

    def rows(self, width, dtype=None):
        """NaN past the last row, which must not spread."""
        values = self.integers(ROWS + SPARE, width, dtype=torch.float32)
        values[ROWS:] = torch.nan
        return values.to(dtype or self.dtype)

    def powers(self, *shape):
        return 2.0 ** self.integers(*shape, low=-1, high=2, dtype=torch.float32)

    def matrices(self, kind, transposed):
        count, (lines, width) = len(COUNTS), SHAPE[::-1] if transposed else SHAPE
        if kind == "fp8":
            scales = self.powers(count, -(-lines // 128), -(-width // 128))
            return Matrices(self.integers(count, lines, width, dtype=torch.float8_e4m3fn), scales, transposed)
        if kind == "mxfp4":
            data = self.integers(count, lines, width // 2, low=0, high=256, dtype=torch.uint8)
            scales = self.integers(count, lines, width // 32, low=126, high=129, dtype=torch.uint8)
            return Matrices(data, scales, transposed)
        return Matrices(self.integers(count, lines, width), None, transposed)

    def check_linear(self, kernels, terms, biases=None, dtype=None):
        got = kernels.linear(terms, biases, dtype or self.dtype)
        want = self.library.linear(terms, biases, torch.float64).to(dtype or self.dtype)
        assert got.dtype == want.dtype
        assert torch.equal(got[kernels.first_row : ROWS], want[kernels.first_row : ROWS])


@pytest.fixture(
    params=[
        pytest.param(("cpu", torch.bfloat16), id="host"),
        pytest.param(("cuda", torch.bfloat16), id="gpu-bfloat16", marks=pytest.mark.gpu),
        pytest.param(("cuda", torch.float16), id="gpu-float16", marks=pytest.mark.gpu),
    ]
)
def bench(request, monkeypatch):
    if request.param[0] == "cpu":
        run_on_host(monkeypatch)
    return Bench(*request.param)


@pytest.mark.parametrize("kind", ["plain", "fp8", "mxfp4"])
def test_linear_is_exact_in_each_format_direction_and_tile(bench, kind):
    variants = list(itertools.product([False, True], repeat=2))
    if bench.device == "cpu" and kind != "plain":  # Each variant is a compile, and a format's two take turns.
        variants = variants[1:3] if kind == "fp8" else variants[::3]
    for small, transposed in variants:
        matrices = bench.matrices(kind, transposed)
        term = Term(bench.rows(SHAPE[1]), matrices)
        if kind == "fp8" and not transposed:
            term = Term(bench.rows(SHAPE[1], torch.float8_e4m3fn), matrices, bench.powers(ROWS + SPARE, 4))
        bench.check_linear(bench.kernels(small), [term], None if transposed else bench.integers(len(COUNTS), SHAPE[0]))


def test_linear_takes_any_strides_two_terms_and_one_column(bench):
    kernels, count = bench.kernels(small=True), len(COUNTS)
    left, right = bench.rows(48).chunk(2, dim=1)
    viewed, stepped = bench.integers(count, 24, 40).mT, bench.integers(count, 40, 49)[:, :, 1::2]
    biases = bench.integers(count, 80)[:, ::2]
    bench.check_linear(kernels, [Term(left, Matrices(viewed)), Term(right, Matrices(stepped))], biases)
    bench.check_linear(kernels.beyond(100), [Term(bench.rows(48)[:, ::2], Matrices(viewed))])
    bench.check_linear(kernels, [Term(left, Matrices(bench.integers(count, 1, 24)))], dtype=torch.float32)


def test_products_are_exact_and_add_without_rounding(bench):
    kernels, count = bench.kernels(small=False), len(COUNTS)

    def check(left, right, out, add):
        want = out.double()
        bench.library.products(left, right, want, add)
        kernels.products(left, right, out, add)
        assert torch.equal(out, want.to(out.dtype))

    left, right = 5 * bench.rows(136), 3 * bench.rows(24)
    check(left, right, bench.integers(count, 136, 24), add=False)
    check(right, left, bench.integers(count, 24, 136, dtype=torch.float32), add=True)
    check(right, right, bench.integers(count, 24, 25, dtype=torch.float32)[:, :, 1:], add=True)
    check(bench.rows(1, torch.float32), right, bench.integers(count, 1, 24), add=False)


@pytest.mark.parametrize(
    ("activation", "interleaved"),
    [(Activation("swiglu", 1.702, 2.0, 1.0), True), (Activation("geglu"), False), (Activation("relu2"), False)],
    ids=["swiglu", "geglu", "relu2"],
)
def test_activations(bench, activation, interleaved):
    kernels, inner = bench.kernels(small=True), 272
    down = torch.empty(len(COUNTS), 8, inner, dtype=bench.dtype)
    experts = Experts(down, None, down, None, None, interleaved, activation)
    pre, grad = 0.8 * bench.rows(inner * (1 + activation.kind.gated)), bench.rows(inner)
    weights = bench.powers(len(pre))

    def near(got, want, rtol, atol=1e-3):
        torch.testing.assert_close(got[:ROWS].float(), want[:ROWS].float(), rtol=rtol, atol=atol)

    both = kernels, bench.library
    near(*(each.activate(pre, experts)[0] for each in both), 2**-7)
    for pair in zip(*(each.activate_backward(pre, grad, weights, experts, True) for each in both), strict=True):
        near(*pair, 2**-7)
    fp8 = experts._replace(down=torch.empty_like(down, dtype=torch.float8_e4m3fn))
    values, scales = zip(*(each.activate(pre, fp8) for each in both), strict=True)
    near(*values, 2**-3, 2**-9)  # one step of FP8
    near(*scales, 1e-5, 0)
