"""With FP8 experts, tokens are quantised before they cross the network."""

from dataclasses import replace

import torch

import torch_ep
from tests.contract._kit import assert_same_bits, caught, forward
from tests.contract._setups import Setup, cpu_threads, over
from tests.quantized._layers import make, quantized, run, verify
from torch_ep.backends.rails._plans import Rail

GLOO = [Setup("collective", "phases", 4, "cpu", size) for size in (2, 1)]
KERNELS = [Setup("cuda", "phases", 4, "cuda", size) for size in (2, 1)]

NETWORKS = [Setup("cuda", "processes", 4, "cuda", 2, gin) for gin in (None, "putValue")]


@over(GLOO + KERNELS + NETWORKS)
def test_output_and_gradients(on):
    verify(on, make(on, "fp8", [37, 0, 66, 1]), "fp8")


def _with_and_without_rails(rank, setup, problem):
    return [run(rank, each, problem, "fp8", gradients=False) for each in (setup, replace(setup, domain=None))]


@over(GLOO + KERNELS)
def test_the_bits_are_those_of_one_domain(on):
    """Each token visits one domain, so no sum is rounded twice."""
    problem, experts = make(on, "fp8"), on.setup.domain  # in each domain
    problem = problem.routed([ids[:, :1].clamp(min=0) // experts * experts + ids % experts for ids in problem.ids])
    for across, within in on(_with_and_without_rails, problem):
        assert within["y"].any()
        assert_same_bits(across, within)


@over(KERNELS[:1])
def test_the_kernels_send_a_byte_per_value(on, monkeypatch):
    widths, exchange = set(), Rail.exchange

    def noting(rail, load, **fields):
        widths.add((not load.headers, *(piece["token_bytes"] for piece in load.pieces)))
        exchange(rail, load, **fields)

    monkeypatch.setattr(Rail, "exchange", noting)
    on(run, make(on, "fp8"), "fp8", False, False)
    # Out go two ids, two weights, and 400 values with four scales. A 16-bit sum comes home.
    assert widths == {(False, 8, 8, 400 + 16), (True, 800)}


def _forward(rank, setup, problem, fp8_ranks, max_tokens):
    tensors = problem.local(rank, setup.device)
    tensors = quantized(tensors, "fp8") if rank in fp8_ranks else tensors
    with setup.group(problem, max_tokens=max_tokens) as group:
        return caught(group, lambda: forward(group, tensors))


@over(GLOO[:1] + KERNELS[:1])
def test_too_many_tokens(on):
    errors = on(_forward, make(on, "fp8", [4, 4, 900, 4]), range(4), 4)
    assert isinstance(errors[2], torch_ep.CapacityError)
    assert all("rank 2" in str(error) for error in errors)


@over(GLOO[:1] + cpu_threads(2))
def test_collectives_refuse_ranks_of_different_formats(on):
    """Gloo would abort the process on a message of the wrong size."""
    errors = on(_forward, make(on, "fp8", dtype=torch.bfloat16), [1], 200)
    assert all(isinstance(error, torch_ep.OutOfStepError) for error in errors)
    assert all("FP8 experts" in str(error) and "nothing quantised" in str(error) for error in errors)
