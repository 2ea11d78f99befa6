"""A few layers that between them launch every kernel of the ops, and compare its results with float64.

Most of their time goes to compiling the GEMM kernels, so they all have one H and I. The competitor's two kernels have
their smoke tests in tests/cli/test_stress.py, and the GIN kernel has its own in tests/rails/test_gin.py.
"""

import functools
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.adapters import _layers
from tests.balance.test_loans import cheap_prices, skewed
from tests.contract import _kit
from tests.contract._setups import Runner, Setup
from tests.cuda import test_few
from tests.emulator import emulated, runner
from tests.quantized import _layers as quantized
from tests.rails._chunked import Chunked
from torch_ep.backends import cuda
from torch_ep.backends.cuda import portable
from torch_ep.backends.cuda.config import Variant
from torch_ep.backends.cuda.plans import on_chip
from torch_ep.backends.cuda.runtime.compile import CSRC
from torch_ep.cli._layers import Shape
from torch_ep.testing import run_ranks

SIZES = {"hidden": 128, "inner": 64}
FORMATS = {"bf16": "", "fp8": "fp8", "mxfp4": "mxfp4"}


def plain(format, ranks):
    on = ranks(2)
    _layers.verify(on, _layers.make(on, _layers.Case((0, 0), format), biases=True, **SIZES), frozen=[()] * 2)


def _borrow(rank, setup, layer):
    with setup.group(layer.problem, intermediate=SIZES["inner"]) as group:
        result = _kit.to_cpu(_layers.step(group, layer.local(rank, setup.device)))
        group.check()
        return result, int(group.computed_rows), int(group.expert_load.sum())


def with_loans_and_adapters(format, ranks):
    on = ranks(4)
    layer = _layers.make(on, _layers.Case(format=format), experts=16, top_k=4, biases=True, **SIZES)
    layer = replace(layer, problem=skewed(layer.problem))
    with cheap_prices():
        results, rows, own_rows = zip(*on(_borrow, layer), strict=True)
    assert max(rows) < 0.9 * max(own_rows)
    _layers.check(on, layer, results)


def alone_with_many_tokens(ranks):
    """It gathers its rows, and its sort begins with a histogram."""
    on = ranks(1)
    for stays in False, True:  # whether its activations stay on chip
        with mock.patch.object(on_chip, "_pays", return_value=stays):
            _kit.verify(on, _kit.make(on, [2800], experts=2, top_k=3, **SIZES))


def alone_with_few_tokens(ranks):
    for name in test_few.FORMATS:
        shape, device = Shape(600, SIZES["hidden"], SIZES["inner"], 4, 2), torch.device(ranks(1).device)
        test_few.assert_same_bits_among_few_tokens(shape, name, [1, 20, 40], device=device)


def every_op_across_domains(ranks):
    on = ranks(4, 2)
    _kit.verify(on, _kit.make(on, [40, 0, 9, 70], experts=8, biases=True, **SIZES), path="both")


def in_chunks(network, ranks):
    on = Runner(Chunked("cuda", "phases", 2, ranks(2).device, 1, chunks=3, network=network), run_ranks)
    _kit.verify(on, _kit.make(on, [40, 9], experts=4, biases=True, **SIZES))


def with_fp8_activations(ranks):
    on = ranks(2)
    quantized.verify(on, _kit.make(on, experts=4, fp8_activations=True, **SIZES), "mxfp4", gradients=False)


def without_wgmma(ranks):
    on = ranks(2)
    with mock.patch.object(cuda, "serve", portable.Portable):
        _kit.verify(on, _kit.make(on, experts=4, top_k=2, biases=True, **SIZES), saved_rows=50)


LAYERS = {
    **{
        f"{each.__name__}-{name}": functools.partial(each, format)
        for each in (plain, with_loans_and_adapters)
        for name, format in FORMATS.items()
    },
    **{f"in_chunks-{network}": functools.partial(in_chunks, network) for network in ("paced", "collectives")},
    **{
        each.__name__: each
        for each in (
            alone_with_few_tokens,
            alone_with_many_tokens,
            every_op_across_domains,
            with_fp8_activations,
            without_wgmma,
        )
    },
}


@pytest.mark.gpu
@pytest.mark.smoke
@pytest.mark.parametrize("name", LAYERS)
def test_layer(name):
    LAYERS[name](lambda size, domain=None: Runner(Setup("cuda", "phases", size, "cuda", domain), run_ranks))


@pytest.mark.exhaustive
def test_the_layers_launch_every_kernel_and_need_few_variants():
    spy = mock.patch.object(Variant, "source", autospec=True, side_effect=Variant.source)
    with spy as source, emulated(sms=6) as launched:
        for layer in LAYERS.values():
            layer(runner)
    text = "".join(path.read_text() for path in CSRC.glob("*.cu") if path.stem != "competitor")
    assert set(launched) == set(re.findall(r"\bep_\w+(?=\()", text))
    variants = {call.args[0]._replace(linked=False) for call in source.call_args_list}
    kinds = {(each.backward, each.matrix_bits, each.borrows, each.adapted) for each in variants}
    assert kinds == {(way, bits, both, both) for way in (False, True) for bits in (16, 8, 4) for both in (False, True)}
    assert len(variants) == len(kinds) + 4  # the three that gather, and the one with FP8 activations
