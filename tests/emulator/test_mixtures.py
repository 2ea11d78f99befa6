"""Calls that mix the features at random, on the emulated GPU. Other tests take them one or two at a time.

A seed decides everything, so a failure's seed repeats it. Each one compiles a kernel or two.
"""

import random
from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch

import torch_ep
from tests.adapters import _layers
from tests.contract import _kit
from tests.contract._setups import Runner
from tests.contract.test_values import restride
from tests.emulator import BLACKWELL, HOPPER, Emulated, emulated
from tests.rails._chunked import Chunked
from torch_ep.backends.cuda import prices
from torch_ep.testing import run_ranks

USUAL, SEEDS = (14, 17), 200  # The suite runs two quick ones in which ranks lend experts.
ACTIVATIONS = torch_ep.SwiGLU(), _layers.GPT_OSS["activation"], torch_ep.GeGLU(), torch_ep.ReLU2()
STRIDES = "contiguous", "contiguous", "transposed", "padded", "misaligned", "stepped"


@dataclass(frozen=True)
class Choices:
    """What each rank may choose for itself."""

    strides: dict  # of the tokens' tensors, by name
    frozen: set
    passes: list  # the gradients that each backward asks for
    summed: bool  # whether the matrices' gradients are float32
    tunings: list  # two sets of options, which must give the same bits


def _draw_setup(draw):
    domains, size = draw.choice([(1, 1), (1, 2), (1, 3), (1, 4), (1, 5), (2, 1), (3, 1), (2, 2), (2, 3), (3, 2)])
    if domains == 1:
        return Emulated.of(size)
    network = draw.choice(["mapped", "paced", "collectives"])
    return Chunked("cuda", "phases", domains * size, "cpu", size, chunks=draw.choice([1, 2, 3, 5, 8]), network=network)


def _draw_case(draw):
    activation, kind = draw.choice(ACTIVATIONS), draw.choice(["", "", "", "fp8", "mxfp4"])
    layout = draw.choice(["halves", "interleaved", "pair"]) if activation.gated else "halves"
    unit = {"": 8, "fp8": 16, "mxfp4": 32}[kind]
    hidden, inner = (
        draw.choice([64, 128, 256, *(unit * draw.randint(1, 400 // unit) for _ in range(3))]) for _ in range(2)
    )
    options = {"hidden": hidden, "inner": inner, "activation": activation, "interleaved": layout == "interleaved"}
    options |= {"biases": draw.random() < 0.4, "dtype": draw.choice([torch.bfloat16, torch.bfloat16, torch.float16])}
    if kind == "mxfp4" and draw.random() < 0.5:
        options["fp8_activations"] = True
    ranks = [draw.choice([0, 1, 8, 16, 17, 64, draw.randint(1, 128)]) for _ in range(2)]
    return _layers.Case(
        ranks=tuple(ranks) if draw.random() < 0.5 else (0, 0),
        format=kind,
        pair=layout == "pair",
        transposed=draw.random() < 0.3,
        float32=draw.random() < 0.5,
        strided=draw.random() < 0.5,
        options=options,
    )


def _draw_layer(draw, on):
    tokens = [draw.choice([0, 1, 64, 193, draw.randint(2, 40), draw.randint(40, 300)]) for _ in range(on.size)]
    tokens[draw.randrange(on.size)] += 16  # The tolerance compares sizes of errors, which takes a few of them.
    experts, top_k = on.size * draw.randint(1, 4), draw.choice([1, 2, 2, 3, 4, 7])
    layer = _layers.make(on, _draw_case(draw), tokens, draw.randrange(1000), experts=experts, top_k=top_k)
    # Ids that go through a short table are skewed, repeat within a token, and leave experts and slots empty.
    table = [draw.randrange(experts) for _ in range(draw.randint(1, 2 * experts))] + [-1] * draw.randint(0, 1)
    table = torch.tensor(table, dtype=draw.choice([torch.int32, torch.int64]))
    generator = torch.Generator().manual_seed(draw.randrange(1000))
    ids = [table[torch.randint(len(table), each.shape, generator=generator)] for each in layer.problem.ids]
    return replace(layer, problem=layer.problem.routed(ids))


def _draw_choices(draw, layer, sms, passes):
    names = [*_kit.PER_TOKEN, *layer.adapters]
    names += [name for name in _kit.PER_EXPERT if getattr(layer.problem, name) is not None]
    names = [name for name in names if not (layer.case.format and name in _layers.MATRICES)]
    trained = draw.sample(names, draw.choice([len(names), draw.randint(1, len(names))]))
    cut = draw.randint(1, len(trained))
    return Choices(
        strides={name: draw.choice(STRIDES) for name in ("x", "ids", "weights", "grad")},
        frozen=set(names) - set(trained),
        passes=[trained] if passes == 1 else [trained[:cut], trained[cut:] or trained],
        summed=draw.random() < 0.3,
        tunings=[
            {"headroom": draw.randrange(sms), "saved_rows": draw.choice([None, 0, draw.randrange(500), 10**4])}
            for _ in range(2)
        ],
    )


def _with_up(names):
    return [*names, "up"] if "gate_up" in names else list(names)


def _step(group, layer, choices, tuning):
    tensors = layer.local(group.rank, "cpu")
    tensors |= {name: restride(tensors[name], kind) for name, kind in choices.strides.items()}
    leaves = _layers.leaves_of(tensors, _with_up(choices.frozen))
    matrices = [leaves[name] for name in _layers.MATRICES if name in leaves and not layer.case.format]
    for matrix in matrices * choices.summed:
        matrix.grad_dtype = torch.float32
    y = _layers.forward(group, leaves, **layer.problem.options, **tuning)
    for names in choices.passes:
        inputs = [leaves[name] for name in _with_up(names) if name in leaves]
        for each in inputs:
            each.grad = None
        y.backward(leaves["grad"], retain_graph=True, inputs=inputs)
    result = _layers.backward(y.detach(), leaves)
    return result | {name: result[name].to(y.dtype) for name in _layers.MATRICES if name in result}


def _steps(rank, setup, layer, by_rank, settings):
    choices = by_rank[rank]
    with setup.group(layer.problem, **settings) as group:
        assert group._backend.name == "cuda"
        result, retuned = (_step(group, layer, choices, tuning) for tuning in choices.tunings)
        group.check()
        counted = int(group.expert_load.sum()), int(group.computed_rows)
    _kit.assert_same_bits(retuned, result, f"on rank {rank} between {choices.tunings}")
    with setup.group(layer.problem, **settings | {"spare_experts": 0}) as group:
        unbalanced = _step(group, layer, choices, choices.tunings[0]) if settings["spare_experts"] else result
    for name in result.keys() & {"y", *_kit.PER_TOKEN}:
        assert torch.equal(result[name], unbalanced[name]), f"balancing changed {name} on rank {rank}"
    return result, *counted


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.exhaustive] * (seed not in USUAL)) for seed in range(SEEDS)]
)
def test_a_mixture_is_right_and_keeps_its_bits(seed):
    draw = random.Random(seed)
    on = Runner(_draw_setup(draw), run_ranks)
    layer, sms, passes = _draw_layer(draw, on), draw.choice([3, 4, 6, 9]), draw.choice([1, 1, 2])
    by_rank = [_draw_choices(draw, layer, sms, passes) for _ in range(on.size)]
    by_rank = draw.choice([by_rank, by_rank[:1] * on.size])
    settings = {
        "max_tokens": max(map(len, layer.problem.x)) + draw.choice([0, 0, 1, 200]),
        "intermediate": layer.problem.down.shape[2] * draw.choice([1, 2, 8]),
        "spare_experts": draw.choice([0, 1, 2, 2, 3]),
        "timeout": 300.0,
    }
    capability = draw.choice([HOPPER] * 7 + [BLACKWELL])
    print(
        on.setup, layer.case, [tuple(ids.shape) for ids in layer.problem.ids], settings, capability, *by_rank, sep="\n"
    )

    cheap = prices.Prices(1, 1, 1, 1, 2)  # At the real prices no call of this size would lend.
    with emulated(sms, seed, capability), mock.patch.object(prices, "prices_of", lambda variant: cheap):
        results, loads, rows = zip(*on(_steps, layer, by_rank, settings), strict=True)
    _layers.check(on, layer, results, [each.frozen for each in by_rank])
    assert sum(loads) == sum(rows) == 2 * sum(int((ids >= 0).sum()) for ids in layer.problem.ids)
    assert loads != rows or seed not in USUAL, "no rank lent: choose another seed for USUAL"
