"""`mega_moe` as GPUs without wgmma run it: the dispatch and combine kernels around grouped GEMMs.

On the CPU, the collective back end moves the rows, and the host runs the portable kernels' source.
"""

import contextlib
import functools
from dataclasses import replace
from unittest import mock

import pytest
import torch

import torch_ep
from tests.contract import _kit
from tests.contract._setups import Runner, Setup, cpu_threads, host_barrier, over, phases
from tests.cuda._host import run_on_host
from tests.quantized import _layers
from torch_ep.backends import _grouped, _unfused, cuda
from torch_ep.backends.collective._backend import Collective
from torch_ep.backends.cuda import portable
from torch_ep.testing import capture

BOTH = cpu_threads(2) + phases(2)
ACROSS_DOMAINS = Setup("cuda", "phases", 4, "cuda", 2)
FEW, MANY = [3, 0], [37, 66]  # tokens by rank, for small tiles and for large ones


class AsKernels:
    """What `Portable` needs of the kernels, from the collective back end."""

    def __init__(self, backend):
        self._backend, self.spoil = backend, _unfused.Synced(backend).spoil

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def named(self, op):
        return contextlib.nullcontext()

    def most_rows(self, tokens, top_k):
        return 2 * max(MANY) * top_k


def _through_portable(backend, op, *args):
    return getattr(portable.Portable(AsKernels(backend)), op)(*args)


@pytest.fixture
def on(request, ranks, monkeypatch):
    monkeypatch.setattr(cuda, "serve", portable.Portable)
    if request.param.device == "cpu":
        run_on_host(monkeypatch)
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
        for op in ("mega_moe", "mega_moe_backward"):
            monkeypatch.setattr(Collective, op, functools.partialmethod(_through_portable, op))
    return Runner(request.param, ranks)


def _make(on, tokens=MANY, **options):
    problem = _kit.make(on, tokens, **{"experts": 4, "top_k": 2, "dtype": torch.bfloat16} | options)
    return problem.routed([ids.masked_fill(ids == 3, -1) for ids in problem.ids])  # One expert gets no rows.


def _verify_however_much_is_saved(on, problem):
    results = _kit.verify(on, problem, saved_rows=50)
    for rows in (0, 10**4):
        for got, wanted in zip(_kit.verify(on, problem, saved_rows=rows), results, strict=True):
            _kit.assert_same_bits(got, wanted, f"with saved_rows={rows}")


@over(BOTH)
@pytest.mark.parametrize(("tokens", "biases"), [(FEW, False), (MANY, True)], ids=["few", "many"])
def test_output_and_gradients(on, tokens, biases):
    _verify_however_much_is_saved(on, _make(on, tokens, biases=biases))


@over(phases(2))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_activation(on, dtype):
    sizes = {"hidden": 264, "inner": 136, "dtype": dtype, "biases": True}
    _kit.verify(on, _make(on, activation=torch_ep.GeGLU(), interleaved=True, **sizes))
    ungated = _make(on, activation=torch_ep.ReLU2(), **sizes)
    _kit.verify(on, replace(ungated, gate_up=ungated.gate_up[:, :136], gate_up_bias=ungated.gate_up_bias[:, :136]))


def _strided(rank, setup, problem):
    tensors = problem.local(rank, setup.device)
    gate, up = tensors["gate_up"].chunk(2, dim=1)
    tensors |= {"gate_up": gate.mT.contiguous().mT, "up": up, "down": tensors["down"].mT.contiguous().mT}
    with setup.group(problem) as group:
        result = _kit.step(group, tensors)
        group.check()
    return _kit.to_cpu(result)


@over(BOTH)
def test_transposed_and_strided_matrices(on):
    problem = _make(on, biases=True)
    _kit.check(on, problem, on(_strided, problem))


@over([*phases(2), ACROSS_DOMAINS])
@pytest.mark.parametrize("kind", _layers.FORMATS)
def test_quantized_experts(on, kind):
    _layers.verify(on, _layers.make(on, kind), kind)
    _layers.verify(on, _layers.make(on, kind, [5] * on.size, biases=True, dtype=torch.float16), kind, pair=True)


@over(phases(2))
def test_mxfp4_with_fp8_activations(on):
    _layers.verify(on, _layers.make(on, "mxfp4", fp8_activations=True), "mxfp4", gradients=False)


@over(BOTH)
@pytest.mark.parametrize(
    ("settings", "by_library"),
    [
        pytest.param({"_GROUPED_MM_MAJORS": (9,)}, True, id="sm_100"),
        pytest.param({"_MOST_BYTES": 0}, False, id="counted"),
        pytest.param({"_MOST_BYTES": 0, "_LIBRARY_ROWS": 17}, True, id="counted-and-large"),
        pytest.param({"_MOST_BYTES": 300_000, "_LIBRARY_ROWS": 17}, False, id="only-the-backward-counted"),
    ],
)
def test_library_gemms_serve_only_large_calls(on, settings, by_library):
    with (
        mock.patch.multiple(portable, **{"_GROUPED_MM_MAJORS": ()} | settings),
        mock.patch.object(_grouped, "grouped_mm", wraps=_grouped.grouped_mm) as grouped_mm,
    ):
        _verify_however_much_is_saved(on, _make(on))
    assert grouped_mm.called == by_library


def _without_sync(rank, setup, problems, kind):
    def step(group, tensors):
        frozen = {key: tensors[key] for key in _layers.MATRICES if kind and key in tensors}
        leaves = _kit.leaves_of({key: value for key, value in tensors.items() if key not in frozen})
        return _kit.backward(_kit.forward(group, leaves | frozen), leaves)

    static, other = (each.local(rank, setup.device) for each in problems)
    static = _layers.quantized(static, kind) if kind else static
    with setup.group(problems[0]) as group:
        replay = capture(lambda: step(group, static))
        first = replay()["y"].clone()
        for key in ("x", "ids", "weights", "grad"):
            static[key].copy_(other[key])
        host_barrier()  # The mode is the whole process's.
        torch.cuda.set_sync_debug_mode("error")
        eager = step(group, static)
        host_barrier()
        torch.cuda.set_sync_debug_mode("default")
        _kit.assert_same_bits(replay(), eager, "in a replay with other routing")
        assert not torch.equal(first, eager["y"])
        group.check()


@over([*phases(2), ACROSS_DOMAINS])
@pytest.mark.parametrize(("kind", "majors"), [(None, ()), (None, (9,)), ("fp8", ()), ("mxfp4", ())], ids=str)
def test_a_step_never_syncs_and_replays_from_a_graph(on, kind, majors, monkeypatch):
    monkeypatch.setattr(portable, "_GROUPED_MM_MAJORS", majors)
    problems = [_make(on, [40] * on.size, biases=not majors, seed=seed) for seed in range(2)]
    try:
        on(_without_sync, problems, kind)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _fault(rank, setup, problem):
    good, bad = problem.local(rank, setup.device), problem.local(rank, setup.device)
    if rank == 1:
        bad["ids"][0, 0] = 4
    with setup.group(problem, on_fault="defer") as group:
        spoiled = _kit.to_cpu(_kit.step(group, bad))
        error = _kit.caught(group, lambda: None)
        group.reset()
        result = _kit.to_cpu(_kit.step(group, good))
        group.check()
    return spoiled, error, result


@over(phases(2))
def test_a_fault_spoils_every_output_and_names_the_op(on):
    problem = _make(on, biases=True)
    spoiled, errors, results = zip(*on(_fault, problem), strict=True)
    assert all(value.isnan().all() for each in spoiled for value in each.values())
    assert isinstance(errors[0], torch_ep.Error)
    assert "rank 1 passed expert id 4 to mega_moe" in str(errors[1])
    _kit.check(on, problem, results)
