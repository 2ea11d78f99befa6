"""CUDA graphs and host syncs, on the kernels."""

import random

import torch

from tests.contract._kit import assert_same_bits, check, forward, make, step, to_cpu
from tests.contract._setups import across, host_barrier, over, phases, processes, streams
from torch_ep.testing import capture

FIXED = {"path": "both", "capacity": 1000}


def _replay(rank, setup, problems, replays):
    inputs = [each.local(rank, setup.device) for each in problems]
    static = {key: value.clone() for key, value in inputs[0].items()}
    with setup.group(problems[0]) as group:
        eager = [step(group, each, **FIXED) for each in inputs]
        training = capture(lambda: step(group, static, **FIXED))
        with torch.no_grad():
            serving = capture(lambda: forward(group, static, **FIXED))
        group.check()
        group._backend.reset(2**24 - 30)
        order = random.Random(0)
        for turn in range(replays):
            now, between = order.randrange(len(inputs)), order.randrange(len(inputs))
            for key, value in inputs[now].items():
                static[key].copy_(value)
            assert_same_bits(training(), eager[now], f"in replay {turn}")
            if turn % 4 == 0:
                assert_same_bits(step(group, inputs[between], **FIXED), eager[between], f"after replay {turn}")
            assert torch.equal(serving(), eager[now]["y"]), f"forward differs in replay {turn}"
        group.check()
    return to_cpu(eager[-1])


@across(phases(1, 2, 4, 8) + streams(4) + processes(2), may_sync=False)
def test_replays_equal_eager_between_other_calls_and_across_the_rounds_wrap(on):
    problems = [make(on, seed=seed) for seed in range(5)]
    replays = 100 if on.size <= 4 and on.setup.how != "processes" else 12
    check(on, problems[-1], on(_replay, problems, replays), "both")


def _without_sync(rank, setup, problem):
    mine = problem.local(rank, setup.device)
    with setup.group(problem) as group:
        step(group, mine, **FIXED)
        host_barrier()  # The mode is the whole process's.
        torch.cuda.set_sync_debug_mode("error")
        result = step(group, mine, **FIXED)
        host_barrier()
        torch.cuda.set_sync_debug_mode("default")
        group.check()
    return to_cpu(result)


@across(phases(1, 4) + processes(2), may_sync=False)
def test_a_whole_step_never_syncs(on):
    problem = make(on)
    try:
        results = on(_without_sync, problem)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    check(on, problem, results, "both")


def _change_streams(rank, setup, problems):
    inputs = [each.local(rank, setup.device) for each in problems]
    with setup.group(problems[0]) as group:
        expected = [step(group, each, **FIXED) for each in inputs]
        torch.cuda.synchronize()
        results = []
        for each in inputs:
            with torch.cuda.stream(torch.cuda.Stream()):
                results.append(step(group, each, **FIXED))
        torch.cuda.synchronize()
        group.check()
    for result, want in zip(results, expected, strict=True):
        assert_same_bits(result, want)
    return to_cpu(results[0])


@across(processes(1, 2))
def test_calls_on_different_streams_do_not_overlap(on):
    problems = [make(on, seed=seed) for seed in range(4)]
    check(on, problems[0], on(_change_streams, problems), "both")


def _memory():
    """The ranks are threads, so this is all of theirs."""
    torch.cuda.current_stream().synchronize()
    host_barrier()
    allocated = torch.cuda.memory_allocated()
    host_barrier()
    return allocated


def _soak(rank, setup, problems, total):
    inputs = [each.local(rank, setup.device) for each in problems]
    # A small grid each lets the ranks' kernels run side by side.
    headroom = torch.cuda.get_device_properties().multi_processor_count - 4 - 2 * rank
    ops = {"fused": 2, "routed": 4, "both": 6}  # that move data, forward and backward
    order = random.Random(0)
    with setup.group(problems[0], max_tokens=128) as group:

        def run(index, path):
            result = step(group, inputs[index], path=path, capacity=1000, headroom=headroom)
            return torch.cat([value.flatten() for value in result.values()])

        expected = {(index, path): run(index, path) for index in range(len(inputs)) for path in ops}
        wrong = torch.zeros((), dtype=torch.int64, device=setup.device)

        def play(script):
            for move in script:
                wrong.add_((run(*move) != expected[move]).sum())

        scripts = [order.choices(list(expected), k=3) for _ in range(6)]
        graphs = [capture(lambda script=script: play(script)) for script in scripts]
        before, done, turn = _memory(), 0, 0
        while done < total:
            choice, turn = order.randrange(len(scripts)), turn + 1
            if turn % 200:
                graphs[choice]()
            else:
                play(scripts[choice])
            done += sum(ops[path] for _, path in scripts[choice])
            if turn % 4 == 0:
                group.check()  # A full launch queue would block one rank's host while its peers' barriers wait.
        group.check()
        growth = _memory() - before
        return to_cpu(step(group, inputs[0], **FIXED)), int(wrong), growth


@over(streams(8))
def test_a_soak_of_100000_mixed_ops(on):
    counts = [1, 63, 64, 128, 0, 17, 90, 5]
    problems = [make(on, counts[seed:] + counts[:seed], seed=seed) for seed in range(4)]
    results, wrong, growth = zip(*on(_soak, problems, 100_000), strict=True)
    assert wrong == (0,) * 8
    assert max(growth) <= 0
    check(on, problems[0], results, "both")
