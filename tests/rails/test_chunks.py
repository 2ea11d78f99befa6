"""`mega_moe` across domains in chunks, and the other ops in the workspace that chunks leave."""

import collections
import contextlib
import dataclasses
import itertools
from unittest import mock

import pytest
import torch

import torch_ep
from tests.adapters import _layers as adapters
from tests.balance.test_loans import skewed
from tests.contract._kit import (
    PER_EXPERT,
    assert_same_bits,
    caught,
    check,
    float32_gradients,
    forward,
    make,
    step,
    to_cpu,
    verify,
)
from tests.contract._setups import Runner, host_barrier
from tests.emulator import emulated
from tests.quantized import _layers as quantized
from tests.rails._chunked import Chunked, both, over
from torch_ep.backends.cuda import prices
from torch_ep.backends.cuda.rank import Rank
from torch_ep.backends.cuda.topology import Topology
from torch_ep.backends.rails import _chunks
from torch_ep.testing import capture
from torch_ep.testing._stages import Streams

PER_TOKEN = ("y", "x", "weights")
PAIRS = both(4, 2)
STREAMS = Chunked("cuda", "streams", 4, "cuda", 2)
NCCL, GIN = (Chunked("cuda", "processes", 4, "cuda", 2, gin) for gin in (None, "putValue"))


@pytest.fixture
def on(request, ranks):
    with emulated() if request.param.device == "cpu" else contextlib.nullcontext():
        yield Runner(request.param, ranks)


def _small(on, tokens=(40, 0, 13, 29), **options):
    """One rank fills every chunk, one has no tokens, and the others end inside a chunk."""
    return make(on, tokens[: on.size], **{"experts": 2 * on.size, "biases": True} | options)


def _in_chunks_and_whole(rank, setup, problem, take_step=step, settings=None):
    results = []
    for chunks in setup.chunks, 1:
        with setup.group(problem, chunks, **settings or {}) as group:
            result = to_cpu(take_step(group, problem.local(rank, setup.device)))
            group.check()
            results.append((result, group.expert_load.tolist(), int(group.computed_rows)))
    return results


def _compare(on, problem, *arguments):
    """Returns the results in chunks, once what belongs to a token has proved to keep its bits."""
    by_rank = on(_in_chunks_and_whole, problem, *arguments)
    for (got, load, _), (want, whole_load, _) in by_rank:
        assert_same_bits(*({key: each[key] for key in PER_TOKEN if key in each} for each in (got, want)))
        assert load == whole_load
    return [chunked[0] for chunked, _ in by_rank]


def _every_op(group, tensors):
    return step(group, tensors, path="both", capacity=400)


@over([*PAIRS, *both(4, 2, 3, "paced"), *both(3, 1, 8, "paced"), *both(4, 2, 3, "collectives"), STREAMS, NCCL, GIN])
def test_every_op_is_right_and_has_the_bits_of_one_chunk(on):
    problem = _small(on)
    check(on, problem, _compare(on, problem, _every_op), "both")


@over(both(2, 1))
def test_calls_in_a_row_leave_nothing_behind(on):
    verify(on, _small(on, [40, 40]), _small(on, [3, 0], seed=1), _small(on, [9, 31], seed=2))


def _with_each_number_of_saved_rows(rank, setup, problem):
    with setup.group(problem) as group:
        mine = problem.local(rank, setup.device)
        return [to_cpu(step(group, mine, saved_rows=rows)) for rows in (0, 50, group._backend.most_rows(0, 4))]


@over(both(2, 1))
def test_saved_rows_change_no_bit(on):
    for none, some, every in on(_with_each_number_of_saved_rows, _small(on, [40, 7])):
        assert_same_bits(some, none)
        assert_same_bits(every, none)


def test_saved_rows_are_shared_out_whole_and_cover_the_worst_case():
    ranges = Topology(max_tokens=100, chunks=5).chunk_ranges
    for tokens, rows in itertools.product((0, 1, 40, 100, 900), (0, 7, 400, 1600, 1601)):
        shares = _chunks.share_out(ranges, {"tokens": tokens, "saved": 64, "saved_rows": rows, "saved_stride": 2}, 16)
        counts, starts, sizes = (
            [shares[f"{name}[{index}]"] for index in range(5)] for name in ("tokens", "saved", "saved_rows")
        )
        assert sum(counts) == min(tokens, 100)
        assert [*starts, 64 + 2 * rows] == list(itertools.accumulate((2 * size for size in sizes), initial=64))
        assert rows < 1600 or all(size >= 16 * len(chunk) for size, chunk in zip(sizes, ranges, strict=True))


@over(both(2, 1))
def test_gradients_are_not_rounded_between_chunks(on):
    """No rank has tokens for the last chunk, which must still hand the sums over."""
    for (got, _, _), (want, _, _) in on(_in_chunks_and_whole, _small(on), float32_gradients, {"max_tokens": 60}):
        assert want["down"].any()
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-3)  # far below bfloat16's rounding


@over(PAIRS)
def test_ranks_borrow_experts_in_every_chunk(on):
    problem, settings = skewed(_small(on, [60] * 4, hidden=200, inner=104)), {"intermediate": 104}
    with mock.patch.object(prices, "prices_of", lambda variant: prices.Prices(1, 1, 1, 1, 2)):
        by_rank = on(_in_chunks_and_whole, problem, step, settings)
    results, loads, rows = zip(*(chunked for chunked, _ in by_rank), strict=True)
    assert max(rows) < 0.8 * max(map(sum, loads))
    check(on, problem, results)


@pytest.mark.parametrize(
    "frozen", [[PER_EXPERT] * 2, [("x", "gate_up"), ("weights", "down_bias")]], ids=["all", "some"]
)
@over(both(2, 1))
def test_frozen_inputs(on, frozen):
    problem = _small(on, [40, 23])
    results = _compare(on, problem, lambda group, tensors: step(group, tensors, frozen[group.rank]))
    check(on, problem, results, frozen=frozen)


@over(both(2, 1, 3, "paced"))
def test_fp8_tokens(on):
    problem = quantized.make(on, "fp8", [40, 23])
    results = _compare(on, problem, lambda group, tensors: quantized.step(group, quantized.quantized(tensors, "fp8")))
    assert all(value.isfinite().all() and value.any() for result in results for value in result.values())


def _adapted(rank, setup, layer):
    with setup.group(layer.problem, intermediate=layer.problem.down.shape[2]) as group:
        result = to_cpu(adapters.step(group, layer.local(rank, setup.device)))
        group.check()
        return result, int(group.expert_load.sum()), int(group.computed_rows)


@over(both(4, 2, 3))
def test_adapters_on_own_and_borrowed_experts(on):
    layer = adapters.make(on, tokens=[60, 60, 7, 45])
    layer = dataclasses.replace(layer, problem=skewed(layer.problem))
    with mock.patch.object(prices, "prices_of", lambda variant: prices.Prices(1, 1, 1, 1, 2)):
        results, loads, rows = zip(*on(_adapted, layer), strict=True)
    assert max(rows) < max(loads)
    adapters.check(on, layer, results)


def _mishap(rank, setup, problem, mishap):
    mine, outputs = problem.local(rank, setup.device), []
    spoilt = dict(mine)
    if rank == 3 and mishap == "id":
        spoilt["ids"] = torch.cat([mine["ids"][:-1], mine["ids"][-1:] + 100])
    if rank == 3 and mishap == "tokens":
        spoilt |= {key: mine[key].repeat(2, 1) for key in ("x", "ids", "weights")}
    if rank == 3 and mishap == "bias":  # Only its own domain can see this, and only after the first exchange.
        spoilt["down_bias"] = None
    with setup.group(problem, intermediate=problem.down.shape[2]) as group:
        with torch.no_grad():
            error = caught(group, lambda: outputs.append(forward(group, spoilt)))
        group.reset()
        with torch.no_grad():
            return error, outputs, {"y": forward(group, mine).cpu()}


@pytest.mark.parametrize(
    ("mishap", "kind"),
    [("id", torch_ep.RoutingError), ("tokens", torch_ep.CapacityError), ("bias", torch_ep.OutOfStepError)],
)
@over([*both(4, 2, 3), *both(4, 2, 3, "collectives")])
def test_a_fault_spoils_every_chunk_on_every_rank_and_reset_cures_it(on, mishap, kind):
    problem = _small(on, hidden=200, inner=104)
    with mock.patch.object(prices, "prices_of", lambda variant: prices.Prices(1, 1, 1, 1, 2)):
        errors, outputs, results = zip(*on(_mishap, problem, mishap), strict=True)
    assert isinstance(errors[3], kind)
    assert all("rank 3" in str(error) for error in errors), errors
    assert all(y.isnan().all() for each in outputs for y in each)
    check(on, problem, results, frozen=[("x", "weights", *PER_EXPERT)] * on.size)


class _Dying(Streams):
    """It launches nothing after so many waits, and only goes on meeting the other threads."""

    def __init__(self, meet, waits):
        super().__init__(meet)
        self.waits = waits

    def work(self, stage):
        if self.waits > 0:
            super().work(stage)

    def wait(self, stage):
        self.waits -= 1
        if self.waits >= 0:
            return super().wait(stage)
        self.meet()
        self.meet()


def _dies_after_each_wait(rank, setup, problem):
    mine, errors = problem.local(rank, setup.device), []
    with setup.group(problem) as group, torch.no_grad():
        forward(group, mine)  # which compiles
    with setup.group(problem, timeout=0.4) as group, torch.no_grad():
        y, members = forward(group, mine), group._members
        for waits in range(4 * setup.chunks + 4):  # Each step has two for its exchange, and each chunk two barriers.
            runner = _Dying(members.runner.meet, waits) if rank == 3 else members.runner
            with mock.patch.object(members, "runner", runner):
                errors.append(caught(group, lambda: [forward(group, mine) for _ in range(2)]))
            group.reset()
            assert_same_bits({"y": forward(group, mine)}, {"y": y})
            group.check()
            host_barrier()
    return errors


@over([Chunked("cuda", "streams", 4, "cuda", 2, chunks=3)])
def test_a_rank_that_stops_during_any_chunk_is_named(on):
    for errors in on(_dies_after_each_wait, _small(on))[:3]:
        assert all("rank 3 did not reach mega_moe" in str(error) for error in errors), errors


def _syncs_of_a_step(rank, setup, problem, syncs):
    with setup.group(problem) as group:
        before = syncs[group._backend.rank]
        step(group, problem.local(rank, setup.device))
        return syncs[group._backend.rank] - before


@over([*both(2, 1, 1, "collectives"), *both(2, 1, 4, "collectives")])
def test_on_collectives_a_call_waits_for_the_device_once(on, monkeypatch):
    syncs, synchronize = collections.Counter(), Rank.synchronize
    monkeypatch.setattr(Rank, "synchronize", lambda rank: (syncs.update([rank]), synchronize(rank)))
    assert on(_syncs_of_a_step, _small(on), syncs) == [2, 2]  # forward and backward


def _replays(rank, setup, problems):
    inputs = [each.local(rank, setup.device) for each in problems]
    static = {key: value.clone() for key, value in inputs[0].items()}
    with setup.group(problems[0]) as group:
        eager = [step(group, each) for each in inputs]
        narrow = step(group, inputs[1], headroom=torch.cuda.get_device_properties(0).multi_processor_count - 1)
        assert_same_bits(narrow, eager[1], "on one SM")
        replay = capture(lambda: step(group, static))
        for turn in (1, 0, 0, 1):
            for key, value in inputs[turn].items():
                static[key].copy_(value)
            assert_same_bits(replay(), eager[turn])
        group.check()
    return to_cpu(eager[0])


@over([PAIRS[1], STREAMS, GIN])
def test_a_graph_replays_it_and_one_sm_is_enough(on):
    """The middle chunks give an expert several windows."""
    problems = [_small(on, [5000, 4000, 5000, 300], seed=seed) for seed in range(2)]
    problems[0] = problems[0].routed([ids.clamp(max=1) for ids in problems[0].ids])
    check(on, problems[0], on(_replays, problems))
